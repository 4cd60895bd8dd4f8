"""The mask, the softmax and the dropout of scores that lie in memory. Importing this module imports Triton."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.attention import shared_triton as shared
from lightning_det.kernels.attention.preparing_triton import broadcast_strides, threshold_and_boost
from lightning_det.kernels.attention.unfused import Block, Weighing
from lightning_det.kernels.launcher import Launcher

_COLUMNS = tl.constexpr(1024)


def launch(products: Tensor, grads: Tensor | None, block: Block, queries: int, weighing: Weighing) -> None:
    """In place, a block's products become its weights, and the gradients of those become the scores' gradients.

    Both are contiguous, with batches and heads along one axis. ``queries`` counts those of the whole call.
    """
    mask, seeds, dropout, causal, scale = weighing
    heads, rows, keys = products.shape
    place = block.batches.start, block.heads.start, len(block.heads), block.rows.start
    strides = *broadcast_strides(mask, 4), *broadcast_strides(seeds, 2)
    numbers = *place, rows, queries, keys, *strides, *threshold_and_boost(dropout), float(scale), causal
    _launcher(heads * rows, 4, (products, grads, mask, seeds), numbers)


_PLACE = ["first_batch", "first_head", "heads", "first_query", "rows", "queries", "keys"]
_STRIDES = ["mask_batch", "mask_head", "mask_row", "mask_key", "seeds_batch", "seeds_head"]


@triton.jit(do_not_specialize=["mask", "seeds", *_PLACE, *_STRIDES, "threshold"])
def _weigh(
    products, grads, mask, seeds, first_batch, first_head, heads, first_query, rows, queries, keys,
    mask_batch, mask_head, mask_row, mask_key, seeds_batch, seeds_head, threshold, boost, scale, CAUSAL: tl.constexpr,
):  # fmt: skip
    """A program has one query. It reads the row once for its sums, and again to write."""
    number = tl.program_id(0).to(tl.int64)
    batch = first_batch + number // rows // heads
    head = first_head + number // rows % heads
    query = first_query + number % rows
    seen = tl.minimum(keys, query + 1) if CAUSAL else keys
    products += number * keys
    if grads is not None:
        grads += number * keys
    if mask is not None:
        mask += batch * mask_batch + head * mask_head + query * mask_row
    if seeds is not None:
        seeds += batch * seeds_batch + head * seeds_head

    peak = -float("inf")
    total = 0.0
    pull = 0.0
    for first in range(0, keys, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        scores = _scores(products, mask, mask_key, columns, seen, scale)
        higher = tl.maximum(peak, tl.max(scores))
        shift = tl.where(higher == -float("inf"), 0, higher)
        weights = tl.exp(scores - shift)
        fading = tl.exp(peak - shift)
        peak = higher
        total = total * fading + tl.sum(weights)
        if grads is not None:
            of_weights = tl.load(grads + columns, columns < seen, 0)
            of_weights = _dropped(of_weights, seeds, query, queries, columns, seen, threshold, boost)
            pull = pull * fading + tl.sum(weights * of_weights)

    # A query that sees no key gives zeros, as in PyTorch.
    peak = tl.where(total == 0, 0, peak)
    total = tl.where(total == 0, 1, total)
    for first in range(0, keys, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        weights = tl.exp(_scores(products, mask, mask_key, columns, seen, scale) - peak) / total
        if grads is not None:
            of_weights = tl.load(grads + columns, columns < seen, 0)
            of_weights = _dropped(of_weights, seeds, query, queries, columns, seen, threshold, boost)
            tl.store(grads + columns, weights * (of_weights - pull / total), columns < keys)
        weights = _dropped(weights, seeds, query, queries, columns, seen, threshold, boost)
        tl.store(products + columns, weights, columns < keys)


@triton.jit
def _scores(products, mask, stride, columns, seen, scale):
    shown = columns < seen
    scores = tl.load(products + columns, shown, 0) * scale
    if mask is not None:
        terms = tl.load(mask + columns.to(tl.int64) * stride, shown, 0)
        if mask.dtype.element_ty.is_floating():
            scores += terms
        else:
            shown &= terms != 0
    # The choice also keeps the scaling from being fused with what follows, where a huge score would overflow.
    return tl.where(shown, scores, -float("inf"))


@triton.jit
def _dropped(values, seeds, query, queries, columns, seen, threshold, boost):
    """With the fused kernels' choice."""
    if seeds is not None:
        key_seeds = tl.load(seeds + queries + columns, columns < seen, 0)
        values = tl.where(shared.kept(tl.load(seeds + query), key_seeds, threshold), values * boost, 0)
    return values


_launcher = Launcher(_weigh)
