"""A stable sort of a short index in one launch, in Triton. Importing this module imports Triton.

A term's place is the number of terms that sort before it, and a row starts where a term before all of its own would
stand. Counting them takes quadratic work, which the GPU does sooner than the host could launch a radix sort.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher
from lightning_det.kernels.segments import RANKING_BLOCK

# A program ranks this many terms or rows, against a block of terms at a time.
_RANKED = 16
_WARPS = 4


def launch(offsets: Tensor, picks: Tensor, index: Tensor, rows: int) -> None:
    """``(rows + 1) * terms`` must lie well below 2^31."""
    terms = index.numel()
    programs = -(-(terms + rows + 1) // _RANKED)
    _rank(programs, _WARPS, (offsets, picks, index), (index.stride(0), terms, rows, _RANKED, RANKING_BLOCK))


# Triton drops assertions unless it compiles for debugging.
@partial(Launcher, debug=True, sanitize_overflow=False)
@triton.jit(do_not_specialize=["offsets", "picks", "index", "stride", "terms", "rows"])
def _rank(offsets, picks, index, stride, terms, rows, RANKED: tl.constexpr, BLOCK: tl.constexpr):
    # The terms are numbered first, then the rows.
    number = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
    is_term, row = number < terms, number - terms
    key = tl.load(index + number.to(tl.int64) * stride, is_term, 0)
    tl.device_assert((key >= 0) & (key < rows), "index out of bounds", is_term)
    order = tl.where(is_term, key.to(tl.int32) * terms + number, row * terms)

    before = tl.zeros((RANKED, BLOCK), tl.int32)
    for first in range(0, terms, BLOCK):
        position = first + tl.arange(0, BLOCK)[None, :]
        # The last block is filled up with a key that sorts last.
        keys = tl.load(index + position.to(tl.int64) * stride, position < terms, rows)
        before += (keys.to(tl.int32) * terms + position < order[:, None]).to(tl.int32)
    place = tl.sum(before, 1)
    tl.store(picks + place, number, is_term)
    tl.store(offsets + row, place, (row >= 0) & (row <= rows))
