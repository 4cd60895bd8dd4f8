"""Attention's forward pass, with a running softmax. Importing this module imports Triton."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

import math
from collections.abc import Callable
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.attention import shared_triton as shared
from lightning_det.kernels.attention.preparing_triton import Launch, Problem, broadcast_strides, by_rows, jit, source
from lightning_det.kernels.attention.shared_triton import BOOLEAN_RECORD, CHANGES, LOG2_E, MASK_BLOCK, SHOWS
from lightning_det.kernels.launcher import PreparedLaunch


def prepare(
    results: list[Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    dropout: float, causal: bool, scale: float,
) -> Callable[..., None]:  # fmt: skip
    """Gives a function of the results, the query, the key, the value, the mask and the seeds of such a call."""
    records = None if mask is None else results[2].shape
    problem = Problem(query.shape, value.shape, query.dtype, query.device, records, dropout, causal, scale)
    terms = mask if problem.additive else None
    tile = problem.tiles().forward
    sources = [by_rows(key, tile), by_rows(value, tile), source(terms, [1, 1, tile.owned, tile.step])]
    attend = problem.prepare(_attend, tile, query.shape[:3], (results[0], query, key, value, terms), sources)
    if mask is None or records is None:
        return partial(_launch_without_mask, attend)
    # Along a broadcast axis, one square stands for all.
    queries = min(query.size(2), records[2] * MASK_BLOCK.value)
    keys = min(key.size(2), records[3] * MASK_BLOCK.value)
    sizes = records[1], queries, keys, *broadcast_strides(mask, 4)
    sum_up = Launch(PreparedLaunch(_sum_up, num_warps=4), math.prod(records[:4]), sizes, None)
    return partial(_launch_with_mask, sum_up, attend, problem.additive)


def _launch_without_mask(attend: Launch, results: list[Tensor], *inputs: Tensor | None) -> None:
    output, statistics = results
    query, key, value, _, seeds = inputs
    attend((output, statistics, query, None, seeds), (key, value, None))


def _launch_with_mask(
    sum_up: Launch, attend: Launch, additive: bool, results: list[Tensor], *inputs: Tensor | None
) -> None:
    output, statistics, summary = results
    query, key, value, mask, seeds = inputs
    sum_up((summary,), (mask,))
    attend((output, statistics, query, summary, seeds), (key, value, mask if additive else None))


@triton.jit(do_not_specialize=["heads", "queries"])
def _sum_up(summary, mask, heads, queries, keys, mask_batch, mask_head, mask_row, mask_key):
    block, rows, columns = tl.program_id(0).to(tl.int64), tl.cdiv(queries, MASK_BLOCK), tl.cdiv(keys, MASK_BLOCK)
    row = block // columns % rows * MASK_BLOCK + tl.arange(0, MASK_BLOCK)[:, None]
    key = block % columns * MASK_BLOCK + tl.arange(0, MASK_BLOCK)[None, :]
    head, inside = block // columns // rows, (row < queries) & (key < keys)
    mask += head // heads * mask_batch + head % heads * mask_head
    terms = tl.load(mask + row * mask_row + key * mask_key, inside, 0)
    if mask.dtype.element_ty.is_floating():
        shows, changes, record = terms.to(tl.float32) != -float("inf"), terms.to(tl.float32) != 0, summary + block
    else:
        shows, changes, record = terms != 0, terms == 0, summary + block * BOOLEAN_RECORD
        own, half, ones = tl.arange(0, MASK_BLOCK), tl.arange(0, 2), shows.to(tl.int32)
        by_query = tl.sum((ones << own[None, :] % 32).reshape(MASK_BLOCK, 2, 32), 2)
        by_key = tl.sum((ones << own[:, None] % 32).reshape(2, 32, MASK_BLOCK), 1)
        tl.store(record + shared.bits_at(own[:, None], half[None, :], False), by_query)
        tl.store(record + shared.bits_at(own[None, :], half[:, None], True), by_key)
    tl.store(record, tl.max(tl.where(inside & shows, SHOWS, 0)) + tl.max(tl.where(inside & changes, CHANGES, 0)))


@jit("output", "query", "key", "value", "terms")
def _attend(
    output, statistics, query, summary, seeds, key, value, terms,
    output_batch, output_head, output_row, query_batch, query_head, query_row,
    key_batch, key_head, key_row, value_batch, value_head, value_row, terms_batch, terms_head, terms_row,
    summary_batch, summary_head, summary_row, summary_column, heads, queries, keys, threshold, boost, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, ADDITIVE: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, first = shared.place(queries, heads, OWNED, True)
    rows, number = first + tl.arange(0, OWNED), (batch * heads + head).to(tl.int64)
    q = shared.load_rows(query, (query_batch, query_head, query_row), batch, head, rows, queries, WIDTH)
    key_strides = key_batch, key_head, key_row
    value_strides = value_batch, value_head, value_row
    terms_strides = terms_batch, terms_head, terms_row
    summary_strides = summary_batch, summary_head, summary_row, summary_column
    records, masking = shared.mask_of(summary_strides, batch, head, queries, keys)
    if summary is not None:
        summary += records
    if seeds is not None:
        seeds += number * (queries + keys)
        row_seeds = tl.load(seeds + rows, rows < queries, 0)[:, None]
    way = shared.route(summary, masking, first, CAUSAL, False, OWNED, STEP)

    scale *= LOG2_E
    peak, total = tl.full((OWNED,), -float("inf"), tl.float32), tl.zeros((OWNED,), tl.float32)
    mixed = tl.zeros((OWNED, shared.padded(VALUE_WIDTH)), tl.float32)
    for CHECKED in tl.static_range(2):
        for step in range(shared.steps(way, CHECKED, STEP)):
            at = shared.position(way, step, CHECKED, STEP)
            columns = at + tl.arange(0, STEP)
            k = shared.load_step(key, key_strides, batch, head // GROUP, at, keys, STEP, WIDTH)
            scores = shared.dot(q, k.T)
            if CHECKED:
                scores *= scale
                scores = shared.checked(scores, masking, first, at, terms, terms_strides, summary, CAUSAL, False)
                higher = tl.maximum(peak, tl.max(scores, 1))
                shift = tl.where(higher == -float("inf"), 0, higher)
                weights = tl.exp2(scores - shift[:, None])
                fading = tl.exp2(peak - shift)
            else:
                # Scaled last. Fused with the scaling, a huge score less its own rounded value would overflow.
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2((scores - higher[:, None]) * scale)
                fading = tl.exp2((peak - higher) * scale)
            peak, total = higher, total * fading + tl.sum(weights, 1)
            if seeds is not None:
                key_seeds = tl.load(seeds + queries + columns, columns < keys, 0)[None, :]
                weights = tl.where(shared.kept(row_seeds, key_seeds, threshold), weights, 0)
            v = shared.load_step(value, value_strides, batch, head // GROUP, at, keys, STEP, VALUE_WIDTH)
            mixed = shared.dot(weights.to(v.dtype), v, mixed * fading[:, None])
        if not CHECKED:
            peak *= scale

    # A query that sees no key gives zeros, as in PyTorch.
    peak, total = tl.where(total == 0, 0, peak), tl.where(total == 0, 1, total)
    mixed *= (boost / total)[:, None]
    shared.store_rows(mixed, output, (output_batch, output_head, output_row), batch, head, rows, queries, VALUE_WIDTH)
    if ADDITIVE:
        statistics += 2 * (number * queries + rows)
        tl.store(statistics, tl.log2(total) / LOG2_E, rows < queries)
        tl.store(statistics + 1, peak, rows < queries)
    else:
        tl.store(statistics + number * queries + rows, (peak + tl.log2(total)) / LOG2_E, rows < queries)
