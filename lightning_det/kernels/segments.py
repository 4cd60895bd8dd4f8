"""The ordered segment sum, on which most kernels here are built.

The order of additions is a definition: a segment's terms are cut into pieces of ``PIECE``, each piece is summed from
left to right, and so are the pieces' sums. A sum therefore depends on its own terms alone, and not on the other
segments, the strides, the tiling, the device or the presence of Triton.

Operands are (outer, rows, inner) tensors with any strides. Segments run over the rows.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels.launching import launched

PIECE = 256
# Up to this many comparisons, which are made a block at a time, ranking groups an index soonest.
_RANKED_PAIRS = 1 << 27
RANKING_BLOCK = 512
# A longer index is sorted in blocks, and each row is looked up in each block. With more blocks, fewer of those searches
# share their reads. Beyond this product of rows and blocks squared, PyTorch's radix sort is quicker.
SORTED_BLOCK = 2048
_SEARCHES = 1 << 28
# Fewer blocks count as the first of these, which keeps a row's number within the 20 bits that a sorted term has for it.
_FEWEST_BLOCKS = 32
_MOST_BLOCKS = 512
# Without Triton the terms are gathered into memory, at most about this many at a time.
_GATHERED_ELEMENTS = 1 << 27
_KEY_DTYPES = {dtype: torch.iinfo(dtype).max for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)}


class Segments(NamedTuple):
    """Row r of the result is the sum of ``weights[k] * source[picks[k]]`` for k in ``range(*offsets[r : r + 2])``."""

    offsets: Tensor
    picks: Tensor
    weights: Tensor | None
    # An upper bound on a segment's length, known without asking the device.
    longest: int

    @property
    def rows(self) -> int:
        return self.offsets.numel() - 1


@cache
def accumulator(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def sorting_cost(terms: int, rows: int) -> int:
    """The bytes that it takes to group a computed index: itself, the sort's buffers, and the rows' offsets."""
    return 48 * terms + 12 * rows


def require_in_range(index: Tensor, size: int) -> None:
    """Fail as PyTorch does: at once on the CPU, and by a device-side assertion on a GPU, which needs no wait."""
    index.new_empty((), dtype=torch.uint8).expand(size).gather(0, index.reshape(-1))


def group(keys: Tensor, rows: int) -> Segments:
    """The positions of each key in ``range(rows)``, in their order. A key equal to ``rows`` belongs to no segment."""
    keys = keys.reshape(-1)
    if keys.numel() and (grouped := _group_with_triton(keys, rows + 1)):
        return grouped._replace(offsets=grouped.offsets[:-1])
    return _group_by_sorting(keys, rows)


def group_index(index: Tensor, rows: int) -> Segments:
    """``group`` for a caller's index, which has one dimension, is not empty, and must lie in ``range(rows)``."""
    if grouped := _group_with_triton(index, rows):
        return grouped
    require_in_range(index, rows)
    return _group_by_sorting(index, rows)


def group_lines(index: Tensor, places: int) -> Segments | None:
    """For an index whose lines along the last axis each have ``places`` rows of their own. This also checks it.

    It gives None where the lines are too long for one program, or Triton cannot run.
    """
    terms = index.size(-1)
    if max(terms, places) > SORTED_BLOCK:
        return None
    lines = index.reshape(-1, terms)
    offsets = index.new_empty(len(lines) * places + 1, dtype=torch.int64)
    picks = index.new_empty(index.numel(), dtype=torch.int64)
    done = launched("lines_triton", index.device, offsets, picks, lines, places)
    return Segments(offsets, picks, None, terms) if done else None


def _group_with_triton(index: Tensor, rows: int) -> Segments | None:
    """This also checks the index. It gives None where PyTorch's sort is faster, or Triton cannot run."""
    terms = index.numel()
    blocks = max(-(-terms // SORTED_BLOCK), _FEWEST_BLOCKS)
    if (terms + rows) * max(terms, RANKING_BLOCK) <= _RANKED_PAIRS:
        module = "ranking_triton"
    elif blocks <= _MOST_BLOCKS and rows * blocks**2 <= _SEARCHES:
        module = "grouping_triton"
    else:
        return None
    offsets, picks = index.new_empty(rows + 1, dtype=torch.int64), index.new_empty(terms, dtype=torch.int64)
    done = launched(module, index.device, offsets, picks, index, rows)
    return Segments(offsets, picks, None, terms) if done else None


def _group_by_sorting(keys: Tensor, rows: int) -> Segments:
    # A radix sort takes one pass a byte.
    narrow = next(dtype for dtype, largest in _KEY_DTYPES.items() if rows < largest)
    ordered, picks = keys.to(narrow).sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(rows + 1, dtype=narrow, device=keys.device))
    return Segments(offsets, picks, None, picks.numel())


def transposed(positions: Tensor, weights: Tensor | None, size: int) -> Segments:
    """The transpose of the map whose i-th output is ``sum(weights[i] * input[positions[i]])``, of ``size`` inputs."""
    offsets, order, _, longest = group(positions, size)
    return Segments(offsets, order // positions.size(1), None if weights is None else weights.take(order), longest)


def segment_sum(segments: Segments, source: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The sums, as a new contiguous tensor of ``dtype`` or else the source's. Weights must be real."""
    dtype = dtype or source.dtype
    if source.is_complex():
        parts = segment_sum(segments, torch.view_as_real(source).flatten(2), dtype.to_real())
        return torch.view_as_complex(parts.unflatten(2, (source.size(2), 2)))
    result = source.new_empty(source.size(0), segments.rows, source.size(2), dtype=dtype)
    if not (result.numel() and segments.picks.numel()):
        return result.zero_()
    if not launched("segments_triton", source.device, result, segments, source, False):
        result.copy_(_sum_without_triton(segments, source))
    return result


def segment_add(target: Tensor, segments: Segments, source: Tensor) -> None:
    """Add the sums to ``target``, rounding once. The rows of empty segments keep their bits."""
    if not (target.numel() and segments.picks.numel()):
        return
    if target.dtype == torch.bool:
        target.logical_or_(segment_sum(segments, source.to(torch.uint8), torch.int64))
    elif target.is_complex() or not launched("segments_triton", source.device, target, segments, source, True):
        total = (target + segment_sum(segments, source, accumulator(source.dtype))).to(target.dtype)
        target.copy_(total.where(segments.offsets.diff()[:, None] > 0, target))


def segment_product(segments: Segments, source: Tensor) -> Tensor:
    """The products, in the accumulator's dtype. Weights are ignored."""
    terms = source.index_select(1, segments.picks).to(accumulator(source.dtype))
    if terms.is_floating_point():
        return _reduce_in_pieces(terms, segments.offsets, "prod")
    return _multiply_by_doubling(terms, segments.offsets)


def _sum_without_triton(segments: Segments, source: Tensor) -> Tensor:
    outer, _, inner = source.shape
    if outer * inner > 1 and outer * len(segments.picks) * inner > _GATHERED_ELEMENTS:
        dim = 0 if outer > 1 else 2
        return torch.cat([_sum_without_triton(segments, half) for half in source.chunk(2, dim)], dim)
    terms = source.index_select(1, segments.picks).to(accumulator(source.dtype))
    if segments.weights is not None:
        terms *= segments.weights[:, None]
    if terms.is_floating_point():
        return _reduce_in_pieces(terms, segments.offsets, "sum")
    # Integers wrap around, so differences of a running sum are exact.
    running = torch.nn.functional.pad(terms.cumsum(1), (0, 0, 1, 0))
    return running.index_select(1, segments.offsets).diff(dim=1)


def _reduce_in_pieces(terms: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    pieces = (offsets.diff() + PIECE - 1) // PIECE
    first_piece = torch.nn.functional.pad(pieces.cumsum(0), (1, 0))
    owner = torch.repeat_interleave(pieces)
    number = torch.arange(len(owner), device=owner.device) - first_piece[owner]
    cuts = torch.cat([offsets[owner] + number * PIECE, offsets[-1:]])
    # Given several dimensions, segment_reduce walks each segment from left to right on every device.
    values = terms.transpose(0, 1)
    for bounds in (cuts, first_piece):
        values = torch.segment_reduce(values, reduce, offsets=bounds, unsafe=True, initial=int(reduce == "prod"))
    return values.transpose(0, 1)


def _multiply_by_doubling(terms: Tensor, offsets: Tensor) -> Tensor:
    """A segmented running product, for the dtypes that ``torch.segment_reduce`` lacks."""
    position = torch.arange(terms.size(1), device=terms.device)
    depth = position - offsets[torch.searchsorted(offsets, position, right=True) - 1]
    for level in range(int(depth.max()).bit_length()):
        step = 1 << level
        terms = terms * terms.roll(step, 1).where(depth[:, None] >= step, 1)
    return terms.index_select(1, (offsets[1:] - 1).clamp(min=0)).where(offsets.diff()[:, None] > 0, 1)
