"""The forward and the backward pass as operators, which tracing keeps whole, and the autograd function over them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_det.kernels.attention import unfused
from lightning_det.kernels.attention.layouts import aligned, empty_as, empty_output, readable, unexpanded, whole_vectors
from lightning_det.kernels.attention.tiles import BOOLEAN_RECORD, MASK_BLOCK, Card, card_of, is_too_wide_for_tiles
from lightning_det.kernels.launching import launch

_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout, bool causal, float scale, "
    "int layout"
)
# From here on, cuDNN's forward pass is worth the plan that it builds for each new shape.
_KEYS_FOR_CUDNN = 2048


class Attention(torch.autograd.Function):
    """``seeds`` has a random word for each query and then each key of each head. Together they decide the dropout."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> Tensor:
        seeds, *ctx.options = others
        operator = torch.ops.lightning_det.attention.default if _is_traced() else _forward
        results = operator(query, key, value, None if mask is None else unexpanded(mask), *others)
        ctx.save_for_backward(query, key, value, mask, seeds, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, seeds, output, statistics, *summary = ctx.saved_tensors
        of_mask = ctx.needs_input_grad[3]
        compact = None if mask is None else unexpanded(mask)
        others = seeds, *ctx.options, output, statistics, summary[0] if summary else None, grad, of_mask
        # The operator refuses a second derivative, and takes a batch of gradients one by one.
        is_plain = not (_is_traced() or torch.is_grad_enabled()) and torch._C._has_storage(grad)
        operator = _backward if is_plain else torch.ops.lightning_det.attention_backward.default
        grads = operator(query, key, value, compact, *others)
        mask_grad = grads[3].narrow(3, 0, key.size(2)).sum_to_size(mask.shape) if of_mask else None
        return *grads[:3], mask_grad, None, None, None, None, None


def _is_traced() -> bool:
    """Otherwise the dispatcher is spared, which would cost the host as much as a launch."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


@cache
def define_operators() -> Library:
    """They stay defined, since compiled code refers to them."""
    library, tags = Library("lightning_det", "FRAGMENT"), (torch.Tag.needs_exact_strides,)
    library.define(f"attention({_INPUTS}) -> Tensor[]", tags=tags)
    others = "Tensor output, Tensor statistics, Tensor? summary, Tensor grad, bool of_mask"
    library.define(f"attention_backward({_INPUTS}, {others}) -> (Tensor, Tensor, Tensor, Tensor)", tags=tags)
    for name, kernel, fake in (("attention", _forward, _results), ("attention_backward", _backward, _gradients)):
        library.impl(name, torch._disable_dynamo(kernel), "CUDA")
        torch.library.register_fake(f"lightning_det::{name}", fake, lib=library)
    torch.library.register_autograd("lightning_det::attention_backward", _refuse_second_derivative, lib=library)
    return library


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError(
        "lightning_det: fused attention has no second derivative, as in PyTorch. To differentiate twice, call it "
        "inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
    )


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> list[Tensor]:
    seeds, dropout, causal, scale, layout = others
    if mask is None and seeds is None and _suits_cudnn(query, key, value, causal):
        return _forward_by_cudnn(query, key, value, causal, scale, layout)
    results = _results(query, key, value, mask, *others)
    if is_too_wide_for_tiles(query.dtype, query.size(3), value.size(3)):
        with torch._C._DisableAutocast():
            unfused.forward(results[0], query, key, value, mask, causal, scale)
        # The other results are not needed, but must repeat.
        return [results[0], *(result.zero_() for result in results[1:])]
    inputs = *map(aligned, (query, key, value)), readable(mask, query, key)
    launch("attention.forward_triton", query.device, results, *inputs, seeds, dropout, causal, scale)
    return results


def _backward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    *options, _layout, output, statistics, summary, grad, of_mask = others
    grads = _gradients(query, key, value, mask, *others)
    wanted = grads if of_mask else grads[:3]
    if is_too_wide_for_tiles(query.dtype, query.size(3), value.size(3)):
        *_, causal, scale = options
        with torch._C._DisableAutocast():
            unfused.backward(wanted, output, grad, query, key, value, mask, causal, scale)
        return grads
    inputs = *map(aligned, (grad, query, key, value)), readable(mask, query, key)
    launch("attention.backward_triton", query.device, wanted, (output, statistics, summary), *inputs, *options)
    return grads


def _forward_by_cudnn(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, layout: int
) -> list[Tensor]:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    output, statistics, *_ = operator(*map(aligned, (query, key, value)), None, True, 0.0, causal, scale=scale)
    if output.stride() != empty_as(query, layout, "meta").stride():
        output = empty_as(query, layout).copy_(output)
    return [output, statistics.view(*query.shape[:3], 1)]


def _suits_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """Only cuDNN's backward pass varies."""
    (_, _, queries, width), keys = query.shape, key.size(2)
    usual = width == 128 and min(queries, keys) >= _KEYS_FOR_CUDNN and (queries == keys or not causal)
    usual = usual and value.size(3) == width and query.itemsize == 2 and card_of(query.device) is Card.HOPPER
    usual = usual and 0 not in (*query.stride(), *key.stride(), *value.stride())
    return usual and torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.is_available()


def _results(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> list[Tensor]:
    """The output, each query's log-sum-exp, and a record of each square of the mask.

    A mask that is added can be so large that the logarithm is lost beside it. Then the largest score is kept apart.
    """
    additive = mask is not None and mask.dtype != torch.bool
    *_, layout = others
    statistics = query.new_empty((*query.shape[:3], 1 + additive), dtype=torch.float32)
    results = [empty_output(query, value, layout), statistics]
    if mask is not None:
        blocks = [(size + MASK_BLOCK - 1) // MASK_BLOCK for size in mask.shape[2:]]
        results.append(
            query.new_empty((*mask.shape[:2], *blocks, 1 if additive else BOOLEAN_RECORD), dtype=torch.int32)
        )
    return results


def _gradients(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """That of the mask is empty unless it is wanted."""
    *_, layout, _output, _statistics, _summary, _grad, of_mask = others
    mask_grad = query.new_zeros((*query.shape[:3], whole_vectors(key.size(2)))) if of_mask else query.new_empty(0)
    return empty_as(query, layout), empty_as(key, layout), empty_as(value, layout), mask_grad
