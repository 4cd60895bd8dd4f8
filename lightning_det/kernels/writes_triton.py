"""``scatter_`` of short lines, in Triton. Importing this module imports Triton.

One thread writes a line's values in their order, so the last of those with one index wins, as in PyTorch's
deterministic kernel. That one sorts, in dozens of launches.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher

_LINES = tl.constexpr(128)


def launch(target: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """The lines run along ``dim``, beside which there are at most three axes."""
    *_, middles, inners, terms = _in_order(index.shape, dim)
    lines = index.numel() // terms
    strides = [stride for tensor in (target, index, source) for stride in _in_order(tensor.stride(), dim)]
    sizes = lines, middles, inners, terms, target.size(dim)
    _write_lines(-(-lines // _LINES.value), 4, (target, index, source), (*sizes, *strides))


def _in_order(by_axis: Sequence[int], dim: int) -> tuple[int, ...]:
    """Those of three other axes, and then that of ``dim``. An axis that is missing has one place."""
    return (1, 1, 1, *by_axis[:dim], *by_axis[dim + 1 :], by_axis[dim])[-4:]


_TENSORS = ["target", "index", "source"]
_STRIDES = [f"{tensor}_{axis}" for tensor in _TENSORS for axis in ("outer", "middle", "inner", "step")]


# Triton drops assertions unless it compiles for debugging.
@partial(Launcher, debug=True, sanitize_overflow=False)
@triton.jit(do_not_specialize=[*_TENSORS, "lines", "middles", "inners", "terms", "places", *_STRIDES])
def _write_lines(
    target, index, source, lines, middles, inners, terms, places,
    target_outer, target_middle, target_inner, target_step,
    index_outer, index_middle, index_inner, index_step,
    source_outer, source_middle, source_inner, source_step,
):  # fmt: skip
    line = tl.program_id(0).to(tl.int64) * _LINES + tl.arange(0, _LINES)
    inner = line % inners
    middle = line // inners % middles
    outer = line // inners // middles
    target += outer * target_outer + middle * target_middle + inner * target_inner
    index += outer * index_outer + middle * index_middle + inner * index_inner
    source += outer * source_outer + middle * source_middle + inner * source_inner
    exists = line < lines
    for _ in range(terms):
        place = tl.load(index, exists, 0).to(tl.int64)
        in_range = (place >= 0) & (place < places)
        tl.device_assert(in_range, "index out of bounds", exists)
        tl.store(target + place * target_step, tl.load(source, exists), exists & in_range)
        index += index_step
        source += source_step
