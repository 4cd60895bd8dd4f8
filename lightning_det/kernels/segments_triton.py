"""The ordered segment sum in Triton. Importing this module imports Triton.

One thread adds the terms of one sum in order, and nothing is reduced across threads, so the tiling changes only the
speed. A first launch sums the full pieces of long segments in parallel, which keeps skewed indices fast. Each full
piece covers exactly one position that is a multiple of the piece length, and that multiple numbers its partial sum.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc, var-annotated"

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher
from lightning_det.kernels.segments import PIECE, Segments, accumulator

_PIECE = tl.constexpr(PIECE)
_TABLES = ["offsets", "picks", "weights"]
# A fused multiply-add would round differently from the sum without Triton.
_launcher = partial(Launcher, enable_fp_fusion=False)


class Tile(NamedTuple):
    """One program's share: segments by columns, the terms whose loads are in flight together, and its warps."""

    segments: int
    columns: int
    unroll: int
    warps: int


# Sums along the last axis have one column. So the outer axis stands in for the columns, which share a segment's tables.
_ALONG_LAST_AXIS = Tile(32, 8, 2, 1)
# With longer segments than these, the terms of all running programs would then overflow the cache.
_SHORT = 8


def choose_tile(inner: int, longest: int, usual: int) -> Tile:
    if inner >= 64 and usual >= PIECE:  # Few programs, each bound by the latency of its loads.
        return Tile(1, 64, 16, 1)
    columns = min(1 << (inner - 1).bit_length(), 128)
    if longest <= 4:
        return Tile(512 // columns, columns, 2, 4)
    return Tile(min(128 // columns, 32), columns, 8, 1)


def launch(target: Tensor, segments: Segments, source: Tensor, add: bool) -> None:
    outer, rows, inner = target.shape
    offsets, picks, weights, longest = segments
    usual = picks.numel() // rows
    if inner == 1 and usual <= _SHORT and outer >= _ALONG_LAST_AXIS.columns and rows >= _ALONG_LAST_AXIS.segments:
        target = target.transpose(0, 2)
        source = source.transpose(0, 2)
        outer, rows, inner = target.shape
        tile = _ALONG_LAST_AXIS
    else:
        tile = choose_tile(inner, longest, usual)
    blocks = -(-inner // tile.columns)
    tables, shared = (offsets, picks, weights, source), (*_strides(source), inner, *tile[:3])

    partials, pieces = None, 0
    if longest >= PIECE:
        pieces = -(-picks.numel() // PIECE)
        partials = source.new_empty(outer * pieces * inner, dtype=accumulator(source.dtype))
        programs = -(-outer * pieces // tile.segments) * blocks
        _sum_pieces(programs, tile.warps, (partials, *tables), (outer, pieces, rows, rows.bit_length(), *shared))
    programs = -(-outer * rows // tile.segments) * blocks
    sizes = (*_strides(target), add, outer, pieces, rows, *shared)
    _sum_segments(programs, tile.warps, (target, partials, *tables), sizes)


def _strides(operand: Tensor) -> tuple[int, int, int]:
    """A stride that is never taken counts as 0, so that operands of any length share one remembered launch."""
    outer, row, inner = operand.stride()
    return outer if operand.size(0) > 1 else 0, row, inner


@_launcher
@triton.jit(do_not_specialize=["outer", "pieces", "rows", "halvings", *_TABLES])
def _sum_pieces(
    partials, offsets, picks, weights, source,
    outer, pieces, rows, halvings, outer_stride, row_stride, inner_stride, inner,
    SEGMENTS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    slot, column = _tile_of_program(inner, SEGMENTS, COLUMNS)
    batch = slot // pieces
    position = (slot - batch * pieces) * _PIECE
    row = _row_at(offsets, rows, halvings, position)
    start = tl.load(offsets + row)
    first = position - (position - start) % _PIECE
    full = (batch < outer) & (position >= start) & (first + _PIECE <= tl.load(offsets + row + 1))

    terms = source + batch * outer_stride + column * inner_stride
    total = walk(terms, row_stride, column < inner, picks, weights, first, tl.where(full, _PIECE, 0), UNROLL)
    tl.store(partials + slot * inner + column, total, full & (column < inner))


@_launcher
@triton.jit(do_not_specialize=["outer", "pieces", "rows", *_TABLES])
def _sum_segments(
    target, partials, offsets, picks, weights, source,
    target_outer_stride, target_row_stride, target_inner_stride, ADD: tl.constexpr,
    outer, pieces, rows, outer_stride, row_stride, inner_stride, inner,
    SEGMENTS: tl.constexpr, COLUMNS: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    slot, column = _tile_of_program(inner, SEGMENTS, COLUMNS)
    batch = slot // rows
    row = slot - batch * rows
    start = tl.load(offsets + row)
    length = tl.where(batch < outer, tl.load(offsets + row + 1) - start, 0)
    rest = (length % _PIECE).to(tl.int32)

    terms = source + batch * outer_stride + column * inner_stride
    total = walk(terms, row_stride, column < inner, picks, weights, start + length - rest, rest, UNROLL)
    if partials is not None:
        sums = partials + batch * pieces * inner + column
        first, count = (start + _PIECE - 1) // _PIECE, (length // _PIECE).to(tl.int32)
        total = walk(sums, inner, column < inner, None, None, first, count, UNROLL) + total

    place = target + batch * target_outer_stride + row * target_row_stride + column * target_inner_stride
    written = (batch < outer) & (column < inner)
    if ADD:
        written = written & (length > 0)
        total = tl.load(place, written, 0).to(total.dtype) + total
    tl.store(place, total.to(target.dtype.element_ty), written)


@triton.jit
def _tile_of_program(inner, SEGMENTS: tl.constexpr, COLUMNS: tl.constexpr):
    program = tl.program_id(0)
    blocks = (inner + COLUMNS - 1) // COLUMNS
    slot = (program // blocks).to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)
    column = (program % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return slot[:, None], column[None, :]


@triton.jit
def _row_at(offsets, rows, halvings, position):
    """The last row that starts at or before the position."""
    row = tl.zeros_like(position)
    step = tl.full((), 1, tl.int64) << (halvings - 1)
    while step > 0:
        later = tl.minimum(row + step, rows - 1)
        row = tl.where(tl.load(offsets + later) <= position, later, row)
        step = step >> 1
    return row


@triton.jit
def walk(terms, row_stride, in_row, picks, weights, first, count, UNROLL: tl.constexpr):
    """The sum of ``count`` terms from position ``first`` on, from left to right."""
    if terms.dtype.element_ty.is_int():
        total = tl.zeros(terms.shape, tl.int64)
    else:
        total = tl.zeros(terms.shape, tl.float64 if terms.dtype.element_ty.is_fp64() else tl.float32)
    most = tl.max(count)
    done = 0
    while done < most:
        # All loads of a round are issued before the first is needed.
        picked, loaded = (), ()
        for lane in tl.static_range(UNROLL):
            pick = first + done + lane
            if picks is not None:
                pick = tl.load(picks + pick, done + lane < count, 0)
            picked += (pick,)
        for lane in tl.static_range(UNROLL):
            term = tl.load(terms + picked[lane] * row_stride, (done + lane < count) & in_row, 0).to(total.dtype)
            if weights is not None:
                term = term * tl.load(weights + first + done + lane, done + lane < count, 0)
            loaded += (term,)
        for lane in tl.static_range(UNROLL):
            total += loaded[lane]
        done += UNROLL
    return total
