"""A stable counting sort of an index into few rows, in Triton. Importing this module imports Triton.

It gives what ``torch.sort`` gives and checks the index, in two launches. With few rows the sums are so quick that the
host's time for a dozen launches would set the pace.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher

# A program takes a block of terms, and places them a run at a time, one term a thread.
_BLOCK = 2048
_RUN = 64
# The blocks whose counts are read together.
_STRIP = 16
_ANY = ["index", "stride", "terms", "rows"]


def launch(offsets: Tensor, picks: Tensor, index: Tensor, rows: int) -> None:
    terms, bins = index.numel(), max(1 << rows.bit_length(), 32)
    blocks = -(-terms // _BLOCK)
    counts = index.new_empty(blocks * bins, dtype=torch.int16)
    shared = index.stride(0), terms, rows, bins, _BLOCK
    _count(blocks, _RUN // 32, (counts, index), shared)
    _place(blocks, _RUN // 32, (offsets, picks, counts, index), (*shared, _RUN, _STRIP))


# Triton drops assertions unless it compiles for debugging.
@partial(Launcher, debug=True, sanitize_overflow=False)
@triton.jit(do_not_specialize=_ANY)
def _count(counts, index, stride, terms, rows, BINS: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    position = block * BLOCK + tl.arange(0, BLOCK)
    keys = _keys_at(position, index, stride, terms, rows)
    tl.device_assert((keys >= 0) & (keys < rows), "index out of bounds", position < terms)
    tl.store(counts + block * BINS + tl.arange(0, BINS), tl.histogram(keys.to(tl.int32), BINS).to(tl.int16))


@Launcher
@triton.jit(do_not_specialize=_ANY)
def _place(
    offsets, picks, counts, index, stride, terms, rows,
    BINS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    in_all, in_earlier = tl.zeros((STRIP, BINS), tl.int32), tl.zeros((STRIP, BINS), tl.int32)
    for first in range(0, blocks, STRIP):
        other = first + tl.arange(0, STRIP)[:, None]
        strip = tl.load(counts + other * BINS + row[None, :], other < blocks, 0).to(tl.int32)
        in_all += strip
        in_earlier += tl.where(other < block, strip, 0)
    lengths = tl.sum(in_all, 0)
    starts = tl.cumsum(lengths, 0) - lengths
    tl.store(offsets + row, starts, (row <= rows) & (block == 0))

    # A term goes to its row's next free place, behind the run's earlier terms of that row.
    free, lane = starts + tl.sum(in_earlier, 0), tl.arange(0, RUN)
    for first in range(block * BLOCK, tl.minimum((block + 1) * BLOCK, terms), RUN):
        keys = _keys_at(first + lane, index, stride, terms, rows).to(tl.int32)
        ahead = (keys[:, None] == keys[None, :]) & (lane[:, None] < lane[None, :])
        places = tl.gather(free, keys, 0) + tl.sum(ahead.to(tl.int32), 0)
        tl.store(picks + places, first + lane, first + lane < terms)
        free += tl.histogram(keys, BINS)


@triton.jit
def _keys_at(position, index, stride, terms, rows):
    """The last block is filled up with a key that sorts last."""
    return tl.load(index + position.to(tl.int64) * stride, position < terms, rows)
