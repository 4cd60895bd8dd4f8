"""Attention, forward and backward in bf16, for ``benchmarks.kernels``."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.kernels_operators import Workload, values, with_backward

# Batch, heads, tokens and width; what hides keys; and the dropout.
CALLS = [
    ((16, 12, 1024, 64), "causal", 0.0),
    ((4, 16, 2048, 128), "causal", 0.0),
    ((1, 16, 16384, 128), "causal", 0.0),
    ((4, 16, 2048, 128), "masked", 0.0),
    ((32, 12, 512, 64), "masked", 0.0),
    ((16, 12, 1024, 64), "causal", 0.1),
    ((32, 12, 512, 64), "padded", 0.1),
    ((128, 12, 197, 64), "unmasked", 0.0),
    ((8, 12, 128, 64), "causal", 0.0),
    ((8, 12, 128, 64), "padded", 0.1),
]


def title(shape: tuple[int, ...], hiding: str, dropout: float) -> str:
    return f"attention, {' x '.join(map(str, shape))}, {hiding}{', dropout' if dropout else ''}"


def attention() -> Iterator[tuple[str, Workload]]:
    for shape, hiding, dropout in CALLS:
        batch, _, tokens, _ = shape
        lengths = torch.randint(tokens // 2, tokens + 1, (batch, 1, 1, 1), device="cuda")
        padding = (torch.arange(tokens, device="cuda") < lengths).expand(-1, -1, tokens, -1)
        mask = padding.tril() if hiding == "masked" else padding if hiding == "padded" else None
        attend = partial(scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout, is_causal=hiding == "causal")
        yield title(shape, hiding, dropout), with_backward(attend, *(values(*shape).bfloat16() for _ in range(3)))
