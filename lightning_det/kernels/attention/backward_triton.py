"""Attention's backward pass. Importing this module imports Triton.

Each launch computes the weights again. That makes seven matrix products where atomics need five, or eight for a wide
head, but each gradient is summed in one order.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.attention import shared_triton as shared
from lightning_det.kernels.attention.preparing_triton import Launch, Problem, by_rows, jit, source
from lightning_det.kernels.attention.shared_triton import LOG2_E
from lightning_det.kernels.attention.tiles import Tile, shares_of_group

# What the first launch notes of each query for the second, a row for each head.
# The pull is the product of the query's output and that output's gradient.
_PULL, _LOGARITHM, _PEAK, _SEED, _NOTES = map(tl.constexpr, range(5))


class _Launches(NamedTuple):
    queries: Launch
    # It also gives the values' gradients, unless they have a launch of their own.
    keys: Launch
    values: Launch | None
    # Into how many programs the heads that share their keys are divided.
    shares: int
    shape_of_notes: tuple[int, int]
    additive: bool

    def __call__(
        self, grads: list[Tensor], results: Sequence[Tensor],
        query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grad: Tensor, seeds: Tensor | None,
    ) -> None:  # fmt: skip
        output, statistics = results[:2]
        summary = None if mask is None else results[2]
        of_query, of_key, of_value = grads[:3]
        of_terms = grads[3] if len(grads) > 3 else None
        terms = mask if self.additive else None
        notes = statistics.new_empty(self.shape_of_notes)
        self.queries((of_query, query, output, grad, statistics, notes, summary, seeds), (key, value, terms, of_terms))

        if self.shares > 1:
            of_key = _room_for_shares(of_key, self.shares)
            of_value = _room_for_shares(of_value, self.shares)
        sources = query, grad, terms, notes
        if self.values is None:
            self.keys((of_key, of_value, key, value, summary, seeds), sources)
        else:
            self.keys((of_key, None, key, value, summary, seeds), sources)
            self.values((None, of_value, key, value, summary, seeds), sources)
        if self.shares > 1:
            torch.sum(of_key, 2, out=grads[1])
            torch.sum(of_value, 2, out=grads[2])


def prepare(
    grads: list[Tensor], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grad: Tensor,
    output: Tensor, summary: Tensor | None, dropout: float, causal: bool, scale: float,
) -> _Launches:  # fmt: skip
    records = None if summary is None else summary.shape
    problem = Problem(query.shape, value.shape, query.dtype, query.device, records, dropout, causal, scale)
    tiles = problem.tiles()
    of_query, of_key, of_value = grads[:3]
    of_terms = grads[3] if len(grads) > 3 else None
    terms = mask if problem.additive else None
    batch, heads, queries, _ = query.shape
    _, key_heads, keys, _ = key.shape

    tile = tiles.queries
    square = [1, 1, tile.owned, tile.step]
    sources = [by_rows(key, tile), by_rows(value, tile), source(terms, square), source(of_terms, square)]
    strided = of_query, query, output, grad, key, value, terms
    for_queries = problem.prepare(_for_queries, tile, (batch, heads, queries), strided, sources)

    shares = shares_of_group(batch * key_heads * keys, problem.group)
    if shares > 1:
        of_key = _room_for_shares(of_key, shares).flatten(1, 2)
        of_value = _room_for_shares(of_value, shares).flatten(1, 2)
    shape_of_notes = batch * heads * _NOTES.value, (queries + 3) // 4 * 4

    def for_keys(tile: Tile) -> Launch:
        notes = shape_of_notes, (shape_of_notes[1], 1), [1, tile.step]
        sources = [by_rows(query, tile), by_rows(grad, tile), source(terms, [1, 1, tile.step, tile.owned]), notes]
        strided = of_key, of_value, key, value, query, grad, terms
        return problem.prepare(_for_keys, tile, (batch, key_heads * shares, keys), strided, sources, shares)

    for_values = tiles.values and for_keys(tiles.values)
    return _Launches(for_queries, for_keys(tiles.keys), for_values, shares, shape_of_notes, problem.additive)


def _room_for_shares(grad: Tensor, shares: int) -> Tensor:
    batch, key_heads, keys, width = grad.shape
    return grad.new_empty(batch, key_heads, shares, keys, width)


@jit("of_query", "query", "output", "grad", "key", "value", "terms")
def _for_queries(
    of_query, query, output, grad, statistics, notes, summary, seeds, key, value, terms, of_terms,
    of_query_batch, of_query_head, of_query_row, query_batch, query_head, query_row,
    output_batch, output_head, output_row, grad_batch, grad_head, grad_row,
    key_batch, key_head, key_row, value_batch, value_head, value_row, terms_batch, terms_head, terms_row,
    summary_batch, summary_head, summary_row, summary_column, heads, queries, keys, threshold, boost, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, ADDITIVE: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    batch, head, first = shared.place(queries, heads, OWNED, True)
    rows, number = first + tl.arange(0, OWNED), (batch * heads + head).to(tl.int64)
    q = shared.load_rows(query, (query_batch, query_head, query_row), batch, head, rows, queries, WIDTH)
    g = shared.load_rows(grad, (grad_batch, grad_head, grad_row), batch, head, rows, queries, VALUE_WIDTH)
    o = shared.load_rows(output, (output_batch, output_head, output_row), batch, head, rows, queries, VALUE_WIDTH)
    pull = tl.sum(o.to(tl.float32) * g.to(tl.float32), 1)
    # The copy engine reads whole rows, so the notes' padding is written too.
    apart = tl.cdiv(queries, 4) * 4
    notes, noted = notes + number * _NOTES * apart + rows, rows < apart
    statistics += (number * queries + rows) * (2 if ADDITIVE else 1)
    logarithm, peak = tl.load(statistics, rows < queries, 0) * LOG2_E, tl.zeros_like(pull)
    tl.store(notes + _PULL * apart, pull, noted)
    tl.store(notes + _LOGARITHM * apart, logarithm, noted)
    if ADDITIVE:
        peak = tl.load(statistics + 1, rows < queries, 0)
        tl.store(notes + _PEAK * apart, peak, noted)
    summary_strides = summary_batch, summary_head, summary_row, summary_column
    records, masking = shared.mask_of(summary_strides, batch, head, queries, keys)
    if summary is not None:
        summary += records
    if seeds is not None:
        seeds += number * (queries + keys)
        row_seeds = tl.load(seeds + rows, rows < queries, 0)
        tl.store(notes + _SEED * apart, row_seeds.to(tl.float32, bitcast=True), noted)
    way = shared.route(summary, masking, first, CAUSAL, False, OWNED, STEP)

    key_strides = key_batch, key_head, key_row
    value_strides = value_batch, value_head, value_row
    terms_strides = terms_batch, terms_head, terms_row
    total = tl.zeros(q.shape, tl.float32)
    for CHECKED in tl.static_range(2):
        for step in range(shared.steps(way, CHECKED, STEP)):
            at = shared.position(way, step, CHECKED, STEP)
            columns = at + tl.arange(0, STEP)
            k = shared.load_step(key, key_strides, batch, head // GROUP, at, keys, STEP, WIDTH)
            v = shared.load_step(value, value_strides, batch, head // GROUP, at, keys, STEP, VALUE_WIDTH)
            scores = shared.dot(q, k.T) * (scale * LOG2_E)
            of_weights = shared.dot(g, v.T)
            if CHECKED:
                scores = shared.checked(scores, masking, first, at, terms, terms_strides, summary, CAUSAL, False)
            weights = _weights(scores, logarithm[:, None], peak[:, None], ADDITIVE)
            if seeds is not None:
                key_seeds = tl.load(seeds + queries + columns, columns < keys, 0)[None, :]
                of_weights = tl.where(shared.kept(row_seeds[:, None], key_seeds, threshold), of_weights * boost, 0)
            of_scores = (weights * (of_weights - pull[:, None])).to(k.dtype)
            if of_terms is not None:
                shared.store_terms(of_scores, of_terms, batch, head, first, at, heads, queries, keys)
            total = shared.dot(of_scores, k, total)
    layout = of_query_batch, of_query_head, of_query_row
    shared.store_rows(total * scale, of_query, layout, batch, head, rows, queries, WIDTH)


@jit("of_key", "of_value", "key", "value", "query", "grad", "terms")
def _for_keys(
    of_key, of_value, key, value, summary, seeds, query, grad, terms, notes,
    of_key_batch, of_key_head, of_key_row, of_value_batch, of_value_head, of_value_row,
    key_batch, key_head, key_row, value_batch, value_head, value_row,
    query_batch, query_head, query_row, grad_batch, grad_head, grad_row, terms_batch, terms_head, terms_row,
    summary_batch, summary_head, summary_row, summary_column, heads, queries, keys, threshold, boost, scale,
    GROUP: tl.constexpr, CAUSAL: tl.constexpr, ADDITIVE: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    OWNED: tl.constexpr, STEP: tl.constexpr, SHARES: tl.constexpr,
):  # fmt: skip
    """Its tiles are transposed: a row is a key. It leaves out a gradient that is None."""
    MEMBERS: tl.constexpr = GROUP // SHARES
    batch, share, first = shared.place(keys, heads // MEMBERS, OWNED, False)
    own = first + tl.arange(0, OWNED)
    k = shared.load_rows(key, (key_batch, key_head, key_row), batch, share // SHARES, own, keys, WIDTH)
    v = shared.load_rows(value, (value_batch, value_head, value_row), batch, share // SHARES, own, keys, VALUE_WIDTH)

    key_total = tl.zeros(k.shape, tl.float32)
    value_total = tl.zeros(v.shape, tl.float32)
    query_strides = query_batch, query_head, query_row
    grad_strides = grad_batch, grad_head, grad_row
    terms_strides = terms_batch, terms_head, terms_row
    summary_strides = summary_batch, summary_head, summary_row, summary_column
    for member in range(MEMBERS):
        head = share * MEMBERS + member
        noted = (batch * heads + head) * _NOTES
        records, masking = shared.mask_of(summary_strides, batch, head, queries, keys)
        its_summary = summary + records if summary is not None else None
        if seeds is not None:
            its_seeds = seeds + (batch * heads + head).to(tl.int64) * (queries + keys) + queries
            key_seeds = tl.load(its_seeds + own, own < keys, 0)[:, None]
        way = shared.route(its_summary, masking, first, CAUSAL, True, OWNED, STEP)
        for CHECKED in tl.static_range(2):
            for step in range(shared.steps(way, CHECKED, STEP)):
                at = shared.position(way, step, CHECKED, STEP)
                q = shared.load_step(query, query_strides, batch, head, at, queries, STEP, WIDTH)
                g = shared.load_step(grad, grad_strides, batch, head, at, queries, STEP, VALUE_WIDTH)
                if of_key is not None:
                    pull = _load_notes(notes, noted + _PULL, at, queries, STEP)
                logarithm = _load_notes(notes, noted + _LOGARITHM, at, queries, STEP)
                peak = _load_notes(notes, noted + _PEAK, at, queries, STEP) if ADDITIVE else None
                scores = shared.dot(k, q.T) * (scale * LOG2_E)
                of_weights = shared.dot(v, g.T)
                if CHECKED:
                    scores = shared.checked(scores, masking, first, at, terms, terms_strides, its_summary, CAUSAL, True)
                weights = _weights(scores, logarithm, peak, ADDITIVE)
                used = weights
                if seeds is not None:
                    row_seeds = _load_notes(notes, noted + _SEED, at, queries, STEP).to(tl.int32, bitcast=True)
                    keep = shared.kept(row_seeds, key_seeds, threshold)
                    used, of_weights = tl.where(keep, weights, 0), tl.where(keep, of_weights * boost, 0)
                if of_value is not None:
                    value_total = shared.dot(used.to(g.dtype), g, value_total)
                if of_key is not None:
                    key_total = shared.dot((weights * (of_weights - pull)).to(q.dtype), q, key_total)
    if of_key is not None:
        key_layout = of_key_batch, of_key_head, of_key_row
        shared.store_rows(key_total * scale, of_key, key_layout, batch, share, own, keys, WIDTH)
    if of_value is not None:
        value_layout = of_value_batch, of_value_head, of_value_row
        shared.store_rows(value_total * boost, of_value, value_layout, batch, share, own, keys, VALUE_WIDTH)


@triton.jit
def _load_notes(notes, row, at, queries, STEP: tl.constexpr):
    if isinstance(notes, tl.tensor_descriptor):
        return notes.load([row, at])
    else:
        apart = tl.cdiv(queries, 4) * 4
        columns = at + tl.arange(0, STEP)
        return tl.load(notes + row.to(tl.int64) * apart + columns, columns < apart, 0)[None, :]


@triton.jit
def _weights(scores, logarithm, peak, ADDITIVE: tl.constexpr):
    if ADDITIVE:
        # Beside a huge mask, a score that rounds otherwise than in the forward pass could overflow.
        scores = tl.minimum(scores - peak, 0, tl.PropagateNan.ALL)
    return tl.exp2(scores - logarithm)
