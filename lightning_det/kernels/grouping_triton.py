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

from lightning_det.kernels.segments import FEW_ROWS
from lightning_det.launcher import Launcher

_BLOCK = 4096
_WARPS = 32
# The blocks whose counts are read together.
_STRIP = 64
# The sort takes seconds to compile, so one version serves all calls.
_ANY = ["index", "stride", "terms", "rows"]


def launch(offsets: Tensor, picks: Tensor, index: Tensor, rows: int) -> None:
    terms, bins = index.numel(), FEW_ROWS + 1
    blocks = -(-terms // _BLOCK)
    counts = index.new_empty(blocks * bins, dtype=torch.int32)
    shared = index.stride(0), terms, rows, bins, _BLOCK
    _count(blocks, _WARPS, (counts, index), shared)
    _place(blocks, _WARPS, (offsets, picks, counts, index), (*shared, _STRIP))


# Triton drops assertions unless it compiles for debugging.
@partial(Launcher, debug=True, sanitize_overflow=False)
@triton.jit(do_not_specialize=_ANY)
def _count(counts, index, stride, terms, rows, BINS: tl.constexpr, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    keys, present = _keys_of(block, index, stride, terms, rows, BLOCK)
    tl.device_assert((keys >= 0) & (keys < rows), "index out of bounds", present)
    tl.store(counts + block * BINS + tl.arange(0, BINS), tl.histogram(keys.to(tl.int32), BINS))


@Launcher
@triton.jit(do_not_specialize=_ANY)
def _place(
    offsets, picks, counts, index, stride, terms, rows, BINS: tl.constexpr, BLOCK: tl.constexpr, STRIP: tl.constexpr
):
    block, blocks, row = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    in_all, in_earlier = tl.zeros((STRIP, BINS), tl.int32), tl.zeros((STRIP, BINS), tl.int32)
    for first in range(0, blocks, STRIP):
        other = first + tl.arange(0, STRIP)[:, None]
        strip = tl.load(counts + other * BINS + row[None, :], other < blocks, 0)
        in_all += strip
        in_earlier += tl.where(other < block, strip, 0)
    starts = _sums_before(tl.sum(in_all, 0))
    tl.store(offsets + row, starts, (row <= rows) & (block == 0))

    # Sorted within the block, a row's terms stand together, and move to their place by one shift.
    shifts = starts + tl.sum(in_earlier, 0) - _sums_before(tl.load(counts + block * BINS + row))
    keys, present = _keys_of(block, index, stride, terms, rows, BLOCK)
    ordered = tl.sort(keys.to(tl.int32) * BLOCK + tl.arange(0, BLOCK))
    places = tl.gather(shifts, ordered // BLOCK, 0) + tl.arange(0, BLOCK)
    tl.store(picks + places, block * BLOCK + ordered % BLOCK, present)


@triton.jit
def _keys_of(block, index, stride, terms, rows, BLOCK: tl.constexpr):
    """The last block is filled up with a key that sorts last."""
    position = block * BLOCK + tl.arange(0, BLOCK)
    present = position < terms
    return tl.load(index + position.to(tl.int64) * stride, present, rows), present


@triton.jit
def _sums_before(counts):
    return tl.cumsum(counts, 0) - counts
