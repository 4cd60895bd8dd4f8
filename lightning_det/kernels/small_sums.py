"""Calls of ``scatter_add`` and ``index_add`` that add whole rows, where a small one's time would go into the host's
checks, views and launches.

How the operands lie in memory, and whether the call is small, is worked out once for each shape. One launch then does
all of a small call, with the bits of the segment sum.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_REMEMBERED_CALLS = 1024
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
# Each program reads the whole index, a block at a time. Beyond these sizes it is quicker to sort the index once.
BLOCK = 2048
_MOST_TERMS = 1 << 14
_MOST_READS = 1 << 24
# A longer index is still shared among enough programs if the rows are many, as with a batch of small graphs.
_TERMS_A_ROW = 16
_MOST_COLUMNS = 128
_VECTOR = 4
# A source whose rows are not contiguous is copied, up to this many elements. A larger one is cut into parts.
_MOST_COPIED = 1 << 23
# A card runs about this many programs at once.
_PROGRAMS_THAT_FILL = 256


class Tiling(NamedTuple):
    """A program owns every ``row_programs``-th row of the target, and every ``column_programs``-th tile of columns."""

    rows: int
    columns: int
    row_programs: int
    column_programs: int
    # The elements that are read together. This divides the length and the strides of the rows.
    vector: int


class RowSum(NamedTuple):
    """The operands are seen as (outer, rows, inner) tensors. The target and the source's rows are contiguous."""

    outer: int
    rows: int
    inner: int
    terms: int
    index_stride: int
    outer_stride: int
    row_stride: int
    # Whether these are the strides of a contiguous copy of the source.
    copies: bool
    # None for a call that is too large for one launch.
    tiling: Tiling | None


def as_row_sum(target: Tensor, dim: int, index: Tensor, source: Tensor, spread: bool) -> RowSum | None:
    """None for any other call, a malformed one too. A ``spread`` index has the source's shape, as for ``scatter``."""
    device = target.get_device()
    if device < 0 or not device == index.get_device() == source.get_device() or not target.is_contiguous():
        return None
    if target.dtype != source.dtype or target.dtype not in _DTYPES or index.dtype not in (torch.int64, torch.int32):
        return None
    return _from_layouts(target.shape, dim, index.shape, index.stride(), source.shape, source.stride(), spread)


@lru_cache(_REMEMBERED_CALLS)
def _from_layouts(
    target: Sequence[int], dim: int, index: Sequence[int], index_strides: Sequence[int],
    source: Sequence[int], source_strides: Sequence[int], spread: bool,
) -> RowSum | None:  # fmt: skip
    if not -len(target) <= dim < len(target) or len(source) != len(target) or 0 in (*target, *source):
        return None
    dim %= len(target)
    terms = source[dim]
    others = [axis for axis in range(len(target)) if axis != dim and source[axis] > 1]
    if (*target[:dim], terms, *target[dim + 1 :]) != source or index != (source if spread else (terms,)):
        return None
    if spread and any(index_strides[axis] for axis in others):
        return None
    outer_stride = _merged_stride(source, source_strides, [axis for axis in others if axis < dim])
    inner_stride = _merged_stride(source, source_strides, [axis for axis in others if axis > dim])
    row_stride = source_strides[dim]
    index_stride = index_strides[dim if spread else 0]
    rows = target[dim]
    inner = math.prod(target[dim + 1 :])
    outer = math.prod(target[:dim])

    copies = False
    if outer_stride is None or inner_stride != 1:
        if math.prod(source) > _MOST_COPIED:
            return None
        copies = True
        outer_stride = terms * inner
        row_stride = inner
    tiling = _tiling(outer, rows, inner, terms, math.gcd(inner, row_stride, outer_stride if outer > 1 else 0))
    return RowSum(outer, rows, inner, terms, index_stride, outer_stride, row_stride, copies, tiling)


def _tiling(outer: int, rows: int, inner: int, terms: int, divisor: int) -> Tiling | None:
    """Enough programs to fill a card, and no more, since each reads the index."""
    own_rows = 4 if rows <= 512 else 8 if rows <= 2048 else 16
    row_programs = _power_of_two(math.ceil(rows / own_rows))
    columns = min(_power_of_two(inner), _MOST_COLUMNS)
    column_tiles = math.ceil(inner / columns)
    reads = outer * row_programs * column_tiles * max(terms, BLOCK)
    if terms > max(_MOST_TERMS, _TERMS_A_ROW * rows) or reads > _MOST_READS:
        return None
    column_programs = min(math.ceil(_PROGRAMS_THAT_FILL / (outer * row_programs)), column_tiles)
    return Tiling(own_rows, columns, row_programs, column_programs, 1 if divisor % _VECTOR else _VECTOR)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _merged_stride(shape: Sequence[int], strides: Sequence[int], axes: list[int]) -> int | None:
    """The stride of these axes seen as one, if they can be."""
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(axes)):
        return None
    return strides[axes[-1]] if axes else 1
