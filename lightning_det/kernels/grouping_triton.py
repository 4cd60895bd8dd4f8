"""A stable sort of an index in three launches, in Triton. Importing this module imports Triton.

It gives what ``torch.sort`` gives and checks the index, where the host's time for a dozen launches would set the pace.
The first launch sorts each block of terms. The second finds the run that each row has in each block, and works out
how far it must move. The third moves the runs.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import PreparedLaunch
from lightning_det.kernels.segments import SORTED_BLOCK

# A term is sorted as one number, its *entry*: its row times the length of a block, plus its position in the block.
_BLOCK = tl.constexpr(SORTED_BLOCK)
_HALVINGS = tl.constexpr(SORTED_BLOCK.bit_length() - 1)
# The runs that a program looks for: those of a few rows in all blocks.
_RUNS = 1024
_WARPS = 16


def launch(offsets: Tensor, picks: Tensor, index: Tensor, rows: int) -> None:
    terms = index.numel()
    blocks = -(-terms // SORTED_BLOCK)
    padded_blocks = max(1 << (blocks - 1).bit_length(), 16)
    own_rows = _RUNS // padded_blocks
    # The entries of all blocks, and then each run's shift.
    tables = index.new_empty(blocks * (SORTED_BLOCK + rows), dtype=torch.int32)
    sort_blocks, find_runs, move_runs = _prepare(index.get_device(), index.dtype, padded_blocks)
    sort_blocks(blocks, (tables, index), index.stride(0), terms, rows)
    find_runs(rows // own_rows + 1, (offsets, tables), blocks, rows, padded_blocks, own_rows)
    move_runs(blocks, (picks, tables), rows)


@cache
def _prepare(*compiled_in: object) -> tuple[PreparedLaunch, ...]:
    return (
        # Triton drops assertions unless it compiles for debugging.
        PreparedLaunch(_sort_blocks, num_warps=_WARPS, debug=True, sanitize_overflow=False),
        PreparedLaunch(_find_runs, num_warps=_WARPS),
        PreparedLaunch(_move_runs, num_warps=_WARPS),
    )


@triton.jit(do_not_specialize=["index", "stride", "terms", "rows"])
def _sort_blocks(tables, index, stride: tl.int64, terms, rows):
    lane = tl.arange(0, _BLOCK)
    position = tl.program_id(0) * _BLOCK + lane
    # The last block is filled up with a key that sorts last.
    keys = tl.load(index + position * stride, position < terms, rows)
    tl.device_assert((keys >= 0) & (keys < rows), "index out of bounds", position < terms)
    tl.store(tables + position, tl.sort(keys.to(tl.int32) * _BLOCK + lane))


@triton.jit(do_not_specialize=["offsets", "blocks", "rows"])
def _find_runs(offsets, tables, blocks, rows, BLOCKS: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    block = tl.arange(0, BLOCKS)[None, :]
    entries = tables + block * _BLOCK
    first = _count_below(entries, row * _BLOCK, block < blocks)
    length = _count_below(entries, (row + 1) * _BLOCK, block < blocks) - first
    offset = tl.sum(first, 1, keep_dims=True)
    tl.store(offsets + row, offset, row <= rows)
    place = offset + tl.cumsum(length, 1) - length
    tl.store(tables + blocks * _BLOCK + row * blocks + block, place - first, (length > 0) & (row < rows))


@triton.jit
def _count_below(entries, bound, present):
    """A binary search in each block that is present."""
    count = tl.zeros((bound.shape[0], entries.shape[1]), tl.int32)
    for halving in tl.static_range(_HALVINGS):
        step = _BLOCK >> (halving + 1)
        count += tl.where(tl.load(entries + count + step - 1, present, bound) < bound, step, 0)
    return count + (tl.load(entries + count, present, bound) < bound).to(tl.int32)


@triton.jit(do_not_specialize=["picks", "rows"])
def _move_runs(picks, tables, rows):
    block = tl.program_id(0)
    blocks = tl.num_programs(0)
    lane = tl.arange(0, _BLOCK)
    entry = tl.load(tables + block * _BLOCK + lane)
    row = entry // _BLOCK
    shift = tl.load(tables + blocks * _BLOCK + row * blocks + block, row < rows)
    tl.store(picks + shift + lane, block * _BLOCK + entry % _BLOCK, row < rows)
