"""The attention calls of common architectures, as transformers and diffusers make them, for ``benchmarks.gpu_time``."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.kernels_operators import Workload, values, with_backward


class Call(NamedTuple):
    batch: int
    heads: int
    queries: int
    width: int
    # "", "causal", "padded", "causal and padded", "bias", or the width of a causal window.
    hiding: str | int = ""
    dropout: float = 0.0
    # Where they differ from the queries'. transformers repeats grouped keys itself if there is a mask.
    key_heads: int | None = None
    keys: int | None = None
    value_width: int | None = None


CALLS = {
    "BERT": Call(32, 12, 512, 64, "padded", 0.1),
    "BERT, 128 tokens": Call(64, 12, 128, 64, "padded", 0.1),
    "MiniLM": Call(64, 12, 256, 32, "padded", 0.1),
    "ESM-2 35M": Call(8, 20, 1024, 24, "padded"),
    "T5": Call(16, 8, 512, 64, "bias", 0.1),
    "GPT-2": Call(16, 12, 1024, 64, "causal", 0.1),
    "Phi-2": Call(4, 32, 2048, 80, "causal"),
    "Phi-3": Call(4, 32, 2048, 96, "causal"),
    "OpenLLaMA 3B": Call(4, 32, 2048, 100, "causal"),
    "Llama 3": Call(2, 32, 2048, 128, "causal", key_heads=8),
    "Llama 3, padded": Call(2, 32, 2048, 128, "causal and padded"),
    "Qwen2 0.5B": Call(4, 14, 2048, 64, "causal", key_heads=2),
    "Falcon 7B": Call(2, 71, 2048, 64, "causal", key_heads=1),
    "Mistral, window": Call(1, 32, 8192, 128, 4096),
    "DeepSeek-V3": Call(2, 16, 4096, 192, "causal", value_width=128),
    "MiniCPM3": Call(2, 40, 2048, 96, "causal", value_width=64),
    "Gemma 7B": Call(2, 16, 4096, 256, "causal"),
    "Gemma 3 1B": Call(2, 4, 4096, 256, "causal", key_heads=1),
    "Gemma 3 4B": Call(2, 8, 4096, 256, "causal", key_heads=4),
    "Gemma 3 4B, window": Call(2, 8, 4096, 256, 1024),
    "Gemma 3 4B, padded": Call(4, 8, 2048, 256, "causal and padded"),
    "Gemma 4, global": Call(1, 8, 4096, 512, "causal"),
    "ViT-B/16": Call(128, 12, 197, 64),
    "DINOv2 at 518 pixels": Call(16, 12, 1370, 64),
    "SigLIP": Call(16, 16, 729, 72),
    "SegFormer": Call(16, 1, 16384, 32, keys=256),
    "DETR's decoder": Call(8, 8, 100, 32, "padded", 0.1, keys=1000),
    "Whisper's encoder": Call(16, 6, 1500, 64),
    "Whisper's decoder": Call(16, 6, 100, 64, keys=1500),
    "Perceiver's cross-attention": Call(32, 1, 512, 256, "padded", 0.1, keys=2048),
    "Stable Diffusion": Call(4, 8, 4096, 40),
    "Stable Diffusion, text": Call(4, 8, 4096, 40, keys=77),
    "Stable Diffusion, deep": Call(16, 8, 256, 160),
    "Stable Diffusion's VAE": Call(4, 1, 4096, 512),
}


def workload(call: Call, dtype: torch.dtype) -> Workload:
    keys = call.keys or call.queries
    key_heads = call.key_heads or call.heads
    shapes = [
        (call.queries, call.heads, call.width),
        (keys, key_heads, call.width),
        (keys, key_heads, call.value_width or call.width),
    ]
    inputs = [values(call.batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]
    options = {"dropout_p": call.dropout, "is_causal": call.hiding == "causal", "enable_gqa": bool(call.key_heads)}
    attend = partial(scaled_dot_product_attention, **options)
    if call.hiding == "bias":
        return with_backward(attend, *inputs, values(call.batch, call.heads, call.queries, keys).to(dtype))
    return with_backward(partial(attend, attn_mask=_mask(call, keys)), *inputs)


def _mask(call: Call, keys: int) -> Tensor | None:
    if call.hiding in ("", "causal"):
        return None
    if isinstance(call.hiding, int):
        return (
            torch.ones(call.batch, 1, call.queries, keys, dtype=torch.bool, device="cuda").tril().triu(1 - call.hiding)
        )
    lengths = torch.linspace(keys / 2, keys, call.batch, device="cuda").view(-1, 1, 1, 1)
    padding = (torch.arange(keys, device="cuda") < lengths).expand(-1, -1, call.queries, -1)
    return padding if call.hiding == "padded" else padding.tril()
