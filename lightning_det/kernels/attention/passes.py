"""The forward and the backward pass: their results, and which kernels compute them.

Both take the query, the key, the value, the mask, the seeds, and the options: dropout, causal, scale and layout.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels.attention import unfused
from lightning_det.kernels.attention.forms import OnceForEachForm
from lightning_det.kernels.attention.layouts import aligned, empty_as, empty_output, readable, unexpanded, whole_vectors
from lightning_det.kernels.attention.tiles import BOOLEAN_RECORD, MASK_BLOCK, Card, card_of, is_too_wide_for_tiles
from lightning_det.kernels.launching import call_on

Options = tuple[float, bool, float, int]

# From here on, cuDNN's forward pass is worth the plan that it builds for each new shape.
_KEYS_FOR_CUDNN = 2048


class _Plan(NamedTuple):
    """Of one pass, for calls of one form."""

    # The shape, strides and dtype of each.
    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    device: torch.device
    # None for heads that are too wide for tiles.
    launch: Callable[..., None] | None
    # Whether the kernels cannot read some input where it lies.
    copies: bool
    suits_cudnn: bool = False

    def allocate(self) -> list[Tensor]:
        device = self.device
        return [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in self.results
        ]


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor | None, options: Options
) -> list[Tensor]:
    """Gives what ``empty_results`` describes."""
    inputs: tuple[Any, ...] = query, key, value, mask
    plan = plan_forward(inputs, options)
    dropout, causal, scale, _ = options
    if plan.suits_cudnn and torch.backends.cuda.cudnn_sdp_enabled():
        return _forward_by_cudnn(plan, *(_readable(*inputs) if plan.copies else inputs)[:3], causal=causal, scale=scale)
    results = plan.allocate()
    if plan.launch is None:
        with torch._C._DisableAutocast():
            unfused.forward(results[0], query, key, value, unfused.Weighing(mask, seeds, dropout, causal, scale))
        # The other results are not needed, but must repeat.
        return [results[0], *(result.zero_() for result in results[1:])]
    call_on(plan.device, plan.launch, results, *(_readable(*inputs) if plan.copies else inputs), seeds)
    return results


def backward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor | None, options: Options,
    results: Sequence[Tensor], grad: Tensor, of_mask: bool,
) -> list[Tensor]:  # fmt: skip
    """Gives what ``empty_gradients`` describes. ``results`` are those of the forward pass."""
    inputs: tuple[Any, ...] = query, key, value, mask, grad
    summary = None if mask is None else results[2]
    plan = plan_backward((*inputs, results[0], summary), (*options, of_mask))
    grads = plan.allocate()
    if of_mask:
        grads[3].zero_()
    if plan.launch is None:
        dropout, causal, scale, _ = options
        with torch._C._DisableAutocast():
            unfused.backward(grads, grad, query, key, value, unfused.Weighing(mask, seeds, dropout, causal, scale))
    else:
        call_on(plan.device, plan.launch, grads, results, *(_readable(*inputs) if plan.copies else inputs), seeds)
    return grads


def empty_results(query: Tensor, value: Tensor, mask: Tensor | None, layout: int) -> list[Tensor]:
    """The output, each query's log-sum-exp, and a record of each square of the mask.

    A mask that is added can be so large that the logarithm is lost beside it. Then the largest score is kept apart.
    """
    additive = mask is not None and mask.dtype != torch.bool
    statistics = query.new_empty((*query.shape[:3], 1 + additive), dtype=torch.float32)
    results = [empty_output(query, value, layout), statistics]
    if mask is not None:
        batch, heads, *sides = unexpanded(mask).shape
        squares = [(side + MASK_BLOCK - 1) // MASK_BLOCK for side in sides]
        results.append(query.new_empty((batch, heads, *squares, 1 if additive else BOOLEAN_RECORD), dtype=torch.int32))
    return results


def empty_gradients(query: Tensor, key: Tensor, value: Tensor, layout: int, of_mask: bool) -> list[Tensor]:
    """Those of the query, the key and the value, and of each score if the mask's is wanted."""
    grads = [empty_as(tensor, layout) for tensor in (query, key, value)]
    if of_mask:
        grads.append(query.new_empty((*query.shape[:3], whole_vectors(key.size(2)))))
    return grads


@OnceForEachForm
def plan_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    dropout: float, causal: bool, scale: float, layout: int,
) -> _Plan:  # fmt: skip
    results = empty_results(query, value, mask, layout)
    plan = _plan("forward_triton", results, (query, key, value, mask), dropout, causal, scale)
    return plan._replace(suits_cudnn=mask is None and not dropout and _suits_cudnn(query, key, value, causal))


@OnceForEachForm
def plan_backward(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grad: Tensor, output: Tensor,
    summary: Tensor | None, dropout: float, causal: bool, scale: float, layout: int, of_mask: bool,
) -> _Plan:  # fmt: skip
    grads = empty_gradients(query, key, value, layout, of_mask)
    return _plan("backward_triton", grads, (query, key, value, mask, grad), output, summary, dropout, causal, scale)


def _plan(module: str, results: list[Tensor], inputs: tuple[Any, ...], *others: Any) -> _Plan:
    query, _, value, *_ = inputs
    layouts = [(result.shape, result.stride(), result.dtype) for result in results]
    if is_too_wide_for_tiles(query.dtype, query.size(3), value.size(3)):
        return _Plan(layouts, query.device, None, False)
    read = _readable(*inputs)
    pairs = zip(inputs, read, strict=True)
    copies = any(given is not None and given.data_ptr() != used.data_ptr() for given, used in pairs)
    # Imported only now, because it imports Triton.
    launch = importlib.import_module(f"{__package__}.{module}").prepare(results, *read, *others)
    return _Plan(layouts, query.device, launch, copies)


def _readable(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Tensor) -> tuple[Any, ...]:
    return aligned(query), aligned(key), aligned(value), readable(mask, query, key), *map(aligned, others)


def _forward_by_cudnn(plan: _Plan, *inputs: Tensor, causal: bool, scale: float) -> list[Tensor]:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    output, statistics, *_ = operator(*inputs, None, True, 0.0, causal, scale=scale)
    (_, strides, _), (shape_of_statistics, _, _) = plan.results
    if output.stride() != strides:
        output = output.new_empty_strided(output.shape, strides).copy_(output)
    return [output, statistics.view(shape_of_statistics)]


def _suits_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """Only cuDNN's backward pass varies."""
    _, _, queries, width = query.shape
    keys = key.size(2)
    usual = width == 128 and min(queries, keys) >= _KEYS_FOR_CUDNN and (queries == keys or not causal)
    usual = usual and value.size(3) == width and query.itemsize == 2 and card_of(query.device) is Card.HOPPER
    usual = usual and 0 not in (*query.stride(), *key.stride(), *value.stride())
    return usual and torch.backends.cudnn.is_available()
