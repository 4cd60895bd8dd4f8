"""The forward and the backward pass as operators, which tracing keeps whole, and the autograd function over them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.library import Library

from lightning_det.kernels.attention.tiles import BOOLEAN_RECORD, MASK_BLOCK
from lightning_det.kernels.launching import launch

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout, bool causal, float scale"
# From here on, cuDNN's forward pass is worth the plan that it builds for each new shape.
_KEYS_FOR_CUDNN = 2048


class Attention(torch.autograd.Function):
    """``seeds`` has a random word for each query and then each key of each head. Together they decide the dropout."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        results = (torch.ops.lightning_det.attention.default if _is_traced() else _forward)(*inputs)
        ctx.save_for_backward(*inputs[:5], *results)
        ctx.options = inputs[5:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return once_differentiable(Attention.backward)(ctx, grad)
        saved, of_mask = ctx.saved_tensors, ctx.needs_input_grad[3]
        operator = torch.ops.lightning_det.attention_backward.default if _is_traced() else _backward
        grads = operator(*saved[:5], *ctx.options, saved[5:], grad, of_mask)
        mask_grad = grads[3][..., : saved[1].size(2)].sum_to_size(saved[3].shape) if of_mask else None
        return *grads[:3], mask_grad, None, None, None, None


def _is_traced() -> bool:
    """Otherwise the dispatcher is spared, which would cost the host as much as a launch."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


@cache
def define_operators() -> Library:
    """They stay defined, since compiled code refers to them."""
    library, tags = Library("lightning_det", "FRAGMENT"), (torch.Tag.needs_exact_strides,)
    library.define(f"attention({_INPUTS}) -> Tensor[]", tags=tags)
    library.define(f"attention_backward({_INPUTS}, Tensor[] results, Tensor grad, bool of_mask) -> Tensor[]", tags=tags)
    for name, kernel, fake in (("attention", _forward, _results), ("attention_backward", _backward, _gradients)):
        library.impl(name, torch._disable_dynamo(kernel), "CUDA")
        torch.library.register_fake(f"lightning_det::{name}", fake, lib=library)
    return library


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> list[Tensor]:
    seeds, _, causal, scale = options
    if mask is None and seeds is None and _suits_cudnn(query, key, causal):
        return _forward_by_cudnn(query, key, value, causal, scale)
    results = _results(query, key, value, mask)
    query, key, value = map(_aligned, (query, key, value))
    mask = _readable(mask, query, key)
    launch("attention.forward_triton", query.device, results, query, key, value, mask, *options)
    return results


def _backward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    grads = _gradients(query, key, value, *others)
    mask, *options, results, grad, _ = others
    query, key, value, grad = map(_aligned, (query, key, value, grad))
    mask = _readable(mask, query, key)
    launch("attention.backward_triton", query.device, grads, results, grad, query, key, value, mask, *options)
    return grads


def _forward_by_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> list[Tensor]:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    output, statistics, *_ = operator(*map(_aligned, (query, key, value)), None, True, 0.0, causal, scale=scale)
    if output.stride() != (promised := _like(query)).stride():
        output = promised.copy_(output)
    return [output, statistics.view(*query.shape[:3], 1)]


def _suits_cudnn(query: Tensor, key: Tensor, causal: bool) -> bool:
    """Only cuDNN's backward pass varies."""
    (_, _, queries, width), keys = query.shape, key.size(2)
    usual = width == 128 and min(queries, keys) >= _KEYS_FOR_CUDNN and (queries == keys or not causal)
    return usual and torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cudnn.is_available()


def _results(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> list[Tensor]:
    """The output, each query's log-sum-exp, and a record of each square of the mask.

    A mask that is added can be so large that the logarithm is lost beside it. Then the largest score is kept apart.
    """
    additive = mask is not None and mask.dtype != torch.bool
    results = [_like(query), query.new_empty((*query.shape[:3], 1 + additive), dtype=torch.float32)]
    if mask is not None:
        blocks = [(tensor.size(2) + MASK_BLOCK - 1) // MASK_BLOCK for tensor in (query, key)]
        results.append(
            query.new_empty((*mask.shape[:2], *blocks, 1 if additive else BOOLEAN_RECORD), dtype=torch.int32)
        )
    return results


def _gradients(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> list[Tensor]:
    of_mask = [query.new_zeros((*query.shape[:3], _whole_vectors(key.size(2))))] if others[-1] else []
    return [_like(query), _like(key), _like(value), *of_mask]


def _like(tensor: Tensor) -> Tensor:
    """With the axes in the tensor's order, so that heads which were split off can be merged without a copy."""
    batch, head, row, column = tensor.stride()
    usual = column == 1 and batch > 1 and head > 1 and row > 1
    return torch.empty_like(tensor) if usual else tensor.new_empty(tensor.shape)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def _readable(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    if mask is None or mask.dtype == torch.bool:
        return mask
    queries, keys = query.size(2), key.size(2)
    if mask.shape[2:] == (queries, keys) and _is_aligned(mask):
        return mask
    return mask.new_empty((*mask.shape[:2], queries, _whole_vectors(keys)))[..., :keys].copy_(mask)


def _is_aligned(tensor: Tensor) -> bool:
    """The copy engine reads rows that start at multiples of 16 bytes."""
    batch, head, row, column = tensor.stride()
    return column == 1 and batch * head * row > 0 and not ((batch | head | row) % 8 or tensor.data_ptr() % 16)


def _whole_vectors(elements: int) -> int:
    return (elements + 7) // 8 * 8
