"""A small segment sum in one launch, in Triton. Importing this module imports Triton.

No program waits for another. Each reads the whole index, and sorts the terms of its own rows into the places that a
stable sort of all would give them. Programs that own the same rows write the same numbers there. Neighbouring rows
belong to different programs, since an index often crowds into the first few.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels import small_sums
from lightning_det.kernels.launcher import PreparedLaunch
from lightning_det.kernels.segments import PIECE
from lightning_det.kernels.segments_triton import walk

_PIECE = tl.constexpr(PIECE)
_BLOCK = tl.constexpr(small_sums.BLOCK)
# Over all of a program's rows: the terms that are compared together, and those whose loads are in flight together.
_COMPARED = tl.constexpr(1024)
_IN_FLIGHT = tl.constexpr(64)
_WARPS = 8


def launch(target: Tensor, index: Tensor, source: Tensor, call: small_sums.RowSum) -> None:
    assert call.tiling is not None
    own_rows, columns, row_programs, column_programs, vector = call.tiling
    lists = index.new_empty(2 * call.terms, dtype=torch.int32)
    alignments = target.data_ptr() % 16, source.data_ptr() % 16
    run = _prepare(target.get_device(), target.dtype, index.dtype, own_rows, columns, vector, alignments)
    tiling = own_rows, columns, vector, row_programs.bit_length() - 1, column_programs
    sizes = call.rows, call.inner, call.terms, call.index_stride, call.outer_stride, call.row_stride
    run(call.outer * row_programs * column_programs, (target, index, source, lists), *tiling, *sizes)


@cache
def _prepare(*compiled_in: object) -> PreparedLaunch:
    # Triton drops assertions unless it compiles for debugging.
    return PreparedLaunch(_add, num_warps=_WARPS, debug=True, sanitize_overflow=False)


_SIZES = ["row_bits", "column_programs", "rows", "inner", "terms", "index_stride", "outer_stride", "row_stride"]


@triton.jit(do_not_specialize=["index", "lists", *_SIZES])
def _add(
    target, index, source, lists, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
    row_bits, column_programs, rows, inner, terms, index_stride: tl.int64, outer_stride: tl.int64, row_stride: tl.int64,
):  # fmt: skip
    """The lowest ``row_bits`` bits of a row's number name the programs that own it."""
    owner = _owner(tl.program_id(0) // column_programs, row_bits)
    batch = tl.program_id(0) // column_programs >> row_bits

    start, end = _select(lists, index, index_stride, terms, rows, owner, row_bits, ROWS)
    tl.debug_barrier()
    picks = lists + terms
    starts, lengths = _sort_by_row(picks, lists, start, end, ROWS)
    tl.debug_barrier()

    # This changes no value, but tells the compiler what divides it.
    inner = inner // VECTOR * VECTOR
    source += batch * outer_stride // VECTOR * VECTOR
    row_stride = row_stride // VECTOR * VECTOR
    row = owner + (tl.arange(0, ROWS)[:, None] << row_bits)
    for first in range(tl.program_id(0) % column_programs * COLUMNS, inner, column_programs * COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        place = target + (batch * rows + row) * inner + column
        written = (lengths[:, None] > 0) & (column < inner)
        values = source + column + tl.zeros((ROWS, 1), tl.int64)
        total = _sum_rows(values, row_stride, column < inner, picks, starts[:, None], lengths[:, None], ROWS)
        total = tl.load(place, written, 0).to(total.dtype) + total
        tl.store(place, total.to(target.dtype.element_ty), written)


@triton.jit
def _owner(row, row_bits):
    return row & ((1 << row_bits) - 1)


@triton.jit
def _select(selected, index, stride, terms, rows, owner, row_bits, ROWS: tl.constexpr):
    """Lists the terms of the program's rows in their order, each with its row. Gives where the list starts and ends."""
    earlier = tl.zeros((_BLOCK,), tl.int32)
    in_range = tl.full((_BLOCK,), True, tl.int1)
    for first in range(0, terms, _BLOCK):
        position = first + tl.arange(0, _BLOCK)
        keys = tl.load(index + position * stride, position < terms, 0)
        in_range &= (keys >= 0) & (keys < rows)
        earlier += ((_owner(keys.to(tl.int32), row_bits) < owner) & (position < terms)).to(tl.int32)
    tl.device_assert(in_range, "index out of bounds")
    start = tl.sum(earlier)
    end = start
    for first in range(0, terms, _BLOCK):
        position = first + tl.arange(0, _BLOCK)
        keys = tl.load(index + position * stride, position < terms, -1)
        row = keys.to(tl.int32)
        own = (_owner(row, row_bits) == owner) & (keys >= 0) & (keys < rows)
        tl.store(selected + end + tl.cumsum(own.to(tl.int32), 0) - 1, position * ROWS + (row >> row_bits), own)
        end += tl.sum(own.to(tl.int32))
    return start, end


@triton.jit
def _sort_by_row(picks, selected, start, end, ROWS: tl.constexpr):
    """A stable counting sort. Gives where each row's terms start in ``picks``, and how many they are."""
    lengths = tl.zeros((ROWS,), tl.int32)
    for first in range(start, end, _COMPARED // ROWS):
        _, in_row = _run_of(selected, first, end, ROWS)
        lengths += tl.sum(in_row, 1)
    starts = start + tl.cumsum(lengths, 0) - lengths
    free = starts
    for first in range(start, end, _COMPARED // ROWS):
        positions, in_row = _run_of(selected, first, end, ROWS)
        places = free[:, None] + tl.cumsum(in_row, 1) - 1
        tl.store(picks + places, positions, in_row != 0)
        free += tl.sum(in_row, 1)
    return starts, lengths


@triton.jit
def _run_of(selected, first, end, ROWS: tl.constexpr):
    """Some selected terms' positions in the index, and for each row which of them belong to it."""
    number = first + tl.arange(0, _COMPARED // ROWS)[None, :]
    entries = tl.load(selected + number, number < end, 0)
    in_row = (number < end) & (entries % ROWS == tl.arange(0, ROWS)[:, None])
    return entries // ROWS, in_row.to(tl.int32)


@triton.jit
def _sum_rows(values, row_stride, in_row, picks, starts, lengths, ROWS: tl.constexpr):
    """The full pieces of a long row are summed side by side, one in each row of the tile."""
    UNROLL: tl.constexpr = _IN_FLIGHT // ROWS
    lane = tl.arange(0, ROWS)[:, None]
    rest = lengths % _PIECE
    last = walk(values, row_stride, in_row, picks, None, starts + lengths - rest, rest, UNROLL)
    total = tl.zeros_like(last)
    if tl.max(lengths) >= _PIECE:
        for row in range(ROWS):
            pieces = tl.sum(tl.where(lane == row, lengths // _PIECE, 0))
            start = tl.sum(tl.where(lane == row, starts, 0))
            for done in range(0, pieces, ROWS):
                counts = tl.where(done + lane < pieces, _PIECE, 0)
                sums = walk(values, row_stride, in_row, picks, None, start + (done + lane) * _PIECE, counts, UNROLL)
                for piece in range(tl.minimum(pieces - done, ROWS)):
                    its_sum = tl.sum(tl.where(lane == piece, sums, 0), 0)
                    total = tl.where(lane == row, total + its_sum[None, :], total)
    return total + last
