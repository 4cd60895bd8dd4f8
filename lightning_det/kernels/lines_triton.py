"""A stable sort of each line of an index by itself, in one launch, in Triton. Importing this module imports Triton.

This is what ``gather`` along the last axis needs for its backward pass: no term leaves its line.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher

_TERMS_A_WARP = 128


def launch(offsets: Tensor, picks: Tensor, index: Tensor, places: int) -> None:
    """Each line of ``index`` has ``places`` rows of its own."""
    lines, terms = index.shape
    bits = max((terms - 1).bit_length(), 7)
    _sort_lines(lines, (1 << bits) // _TERMS_A_WARP, (offsets, picks, index), (*index.stride(), terms, places, bits))


# Triton drops assertions unless it compiles for debugging.
@partial(Launcher, debug=True, sanitize_overflow=False)
@triton.jit(do_not_specialize=["offsets", "picks", "index", "line_stride", "stride", "terms", "places"])
def _sort_lines(offsets, picks, index, line_stride, stride, terms, places, BITS: tl.constexpr):
    line = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, 1 << BITS)
    # The line is filled up with a key that sorts last.
    keys = tl.load(index + line * line_stride + lane.to(tl.int64) * stride, lane < terms, places)
    tl.device_assert((keys >= 0) & (keys < places), "index out of bounds", lane < terms)
    # A term is sorted as one number: its key, and below that its position.
    entries = tl.sort(keys.to(tl.int32) << BITS | lane)
    tl.store(picks + line * terms + lane, line * terms + entries % (1 << BITS), lane < terms)

    # A binary search counts the terms before each place. A line's last offset is also the next one's first.
    ordered = entries >> BITS
    for first in range(0, places + 1, 1 << BITS):
        place = first + lane
        count = tl.zeros_like(lane)
        for halving in tl.static_range(BITS):
            step = 1 << (BITS - 1 - halving)
            count += tl.where(tl.gather(ordered, count + step - 1, 0) < place, step, 0)
        count += (tl.gather(ordered, count, 0) < place).to(tl.int32)
        tl.store(offsets + line * places + place, line * terms + count, place <= places)
