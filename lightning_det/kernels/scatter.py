"""Writes and reductions into indexed places: ``scatter``, ``scatter_add``, ``index_add``, ``put_`` and their relatives.

The backward passes of ``gather``, ``index_select`` and ``take`` are calls of these.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels import scratch
from lightning_det.kernels.launching import launched, may_launch
from lightning_det.kernels.overloads import Update
from lightning_det.kernels.registry import updates
from lightning_det.kernels.segments import (
    Segments,
    accumulator,
    group,
    group_index,
    group_lines,
    require_in_range,
    segment_add,
    segment_product,
    segment_sum,
    sorting_cost,
)
from lightning_det.kernels.small_sums import RowSum, as_row_sum

# PyTorch's own sorted sum never visits the places that get no term, which pays in a large target that gets few.
LARGE_TARGET = 1 << 24
_PLACES_A_TERM = 32
# Visiting a place takes at least as long as this many elements do.
_ELEMENTS_A_VISIT = 8
# Up to these, values are written without a sort, by one thread for each line.
_LONGEST_LINE = 256
_MOST_AXES = 4

_INDEX_DTYPES = (torch.int64, torch.int32)
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class _Reduction(NamedTuple):
    name: str
    include_self: bool
    # The factor of every term.
    alpha: complex


@updates("scatter_add_", "scatter_add", "scatter_add.out")
def scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Update | None:
    if (call := as_row_sum(self, dim, index, src, True)) and (call.tiling or not _is_large(self)):
        return partial(_add_rows, call, index, src)
    return scatter_reduce(self, dim, index, src, "sum")


@updates("scatter_.src", "scatter.src", "scatter.src_out")
def write(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Update | None:
    """This is also the backward pass of ``max`` along a dimension, of ``topk`` and of their relatives."""
    # PyTorch's deterministic kernel fails on a target without dimensions, as in the backward pass of its median.
    if not self.ndim:
        return lambda target: target.unsqueeze(0).scatter_(dim, _with_a_dimension(index), _with_a_dimension(src))
    if not (may_launch(self.device) and _agree(self, dim, index, src)) or self.is_complex() or self.ndim > _MOST_AXES:
        return None
    dim %= self.ndim
    if not (_fits(self.shape, dim, index.shape, src.shape) and index.numel() and index.size(dim) <= _LONGEST_LINE):
        return None
    return partial(_write_lines, dim, index, src)


@updates("scatter_.reduce", "scatter.reduce", "scatter.reduce_out")
def scatter(self: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str) -> Update | None:
    names = {"add": "sum", "multiply": "prod"}
    return scatter_reduce(self, dim, index, src, names[reduce]) if reduce in names else None


@updates("scatter_reduce_.two", "scatter_reduce.two", "scatter_reduce.two_out")
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Update | None:
    # An atomic maximum or minimum does not depend on the order.
    if reduce not in ("sum", "mean", "prod") or not _agree(self, dim, index, src):
        return None
    if reduce == "mean" and self.dtype == torch.bool:
        return None
    # PyTorch's deterministic kernel fails on a target without dimensions.
    may_decline = reduce != "prod" and self.ndim > 0
    self, index, src = map(_with_a_dimension, (self, index, src))
    dim %= self.ndim
    if not _fits(self.shape, dim, index.shape, src.shape):
        return None
    if not index.numel():
        return None if may_decline else _leave_alone
    if may_decline and _stock_is_faster(self, dim, index):
        return None
    return partial(reduce_into, dim=dim, index=index, source=src, reduce=reduce, include_self=include_self)


@updates("index_add_", "index_add", "index_add.out")
def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: complex = 1) -> Update | None:
    if alpha == 1 and (call := as_row_sum(self, dim, index, source, False)) and (call.tiling or not _is_large(self)):
        return partial(_add_rows, call, index, source)
    if (spread := _spread(self, dim, index, source)) is None or not spread.numel():
        return None
    dim %= spread.ndim
    if self.ndim and _stock_is_faster(self, dim, spread):
        return None
    if alpha != 1 and torch.result_type(source, alpha) != source.dtype:
        return None
    return partial(reduce_into, dim=dim, index=spread, source=_with_a_dimension(source), alpha=alpha)


@updates("index_reduce_", "index_reduce", "index_reduce.out")
def index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Update | None:
    spread = _spread(self, dim, index, source)
    if spread is None or reduce not in ("prod", "mean", "amax", "amin"):
        return None
    if not spread.numel():
        return _leave_alone
    source = _with_a_dimension(source)
    return lambda target: _with_a_dimension(target).scatter_reduce_(
        dim, spread, source, reduce, include_self=include_self
    )


@updates("put_", refused_on_cpu=True)
def put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Update | None:
    # PyTorch refuses before it looks at the arguments, so their faults have to be named here.
    if index.dtype != torch.int64 or self.dtype != source.dtype or not self.device == index.device == source.device:
        raise RuntimeError(
            f"put_(): expected an int64 index and a source of {self.dtype}, both on {self.device}, but got an index "
            f"of {index.dtype} on {index.device} and a source of {source.dtype} on {source.device}."
        )
    if index.numel() != source.numel():
        raise IndexError(f"put_(): expected one value an index, but got {source.numel()} for {index.numel()}.")
    if index.numel() and not self.numel():
        raise IndexError("put_(): cannot put elements into an empty tensor.")

    def update(target: Tensor) -> None:
        flat = target.contiguous().view(-1)
        if accumulate and target.is_cuda:
            places = index.where(index >= 0, index + len(flat)).reshape(-1)
            flat.index_add_(0, places, source.reshape(-1))
        else:
            flat.index_put_((index.reshape(-1),), source.reshape(-1), accumulate)
        if not target.is_contiguous():
            target.copy_(flat.view(target.shape))

    return update


def _write_lines(dim: int, index: Tensor, source: Tensor, target: Tensor) -> None:
    if not launched("writes_triton", target.device, target, dim, index, source):
        target.scatter_(dim, index, source)


def _add_rows(call: RowSum, index: Tensor, source: Tensor, target: Tensor) -> None:
    if call.copies:
        source = source.contiguous()
    if call.tiling and launched("small_sums_triton", target.device, target, index, source, call):
        return
    segments = group_index(index.as_strided((call.terms,), (call.index_stride,)), call.rows)
    terms = source.as_strided((call.outer, call.terms, call.inner), (call.outer_stride, call.row_stride, 1))
    segment_add(target.view(call.outer, call.rows, call.inner), segments, terms)


def reduce_into(
    target: Tensor, dim: int, index: Tensor, source: Tensor,
    reduce: str = "sum", include_self: bool = True, alpha: complex = 1,
) -> None:  # fmt: skip
    """``target.scatter_reduce_(...)`` for checked shapes, a non-negative ``dim`` and an index that is not empty."""
    target, shape = _with_a_dimension(target), index.shape
    source, target = _cropped(source, shape), _cropped(target, (*shape[:dim], target.size(dim), *shape[dim + 1 :]))
    reduction = _Reduction(reduce, include_self, alpha)

    # Along the dimensions in which the index is only repeated, whole slices move together under one key.
    keyed = _keyed_dimensions(dim, index)
    if len(keyed) == 1:
        _reduce_slices(target, keyed, group_index(_keys(index, keyed), target.size(dim)), source, reduction)
        return
    order = [*range(keyed[0]), *keyed, *(d for d in range(keyed[0], index.ndim) if d not in keyed)]
    target, index, source = (tensor.permute(order) for tensor in (target, index, source))
    dim = order.index(dim)
    keyed = list(range(keyed[0], keyed[0] + len(keyed)))
    # No sum crosses the other keyed dimensions, so the keys can be sorted in parts.
    cost = sorting_cost(index.size(dim), target.size(dim))
    for part in scratch.parts(index.shape, [d for d in keyed if d != dim], cost, target, index, source):
        places = [target[part].size(d) for d in keyed]
        segments = _group_places(_keys(index[part], keyed), keyed.index(dim), places)
        _reduce_slices(target[part], keyed, segments, source[part], reduction)
        del segments  # before the next part is sorted


def _group_places(keys: Tensor, dim: int, places: list[int]) -> Segments:
    if dim == keys.ndim - 1 and (segments := group_lines(keys, places[dim])):
        return segments
    require_in_range(keys, places[dim])
    return group(_flat_places(keys, dim, places), math.prod(places))._replace(longest=keys.size(dim))


def _reduce_slices(target: Tensor, keyed: list[int], segments: Segments, source: Tensor, reduction: _Reduction) -> None:
    """The segments run over the ``keyed`` dimensions, which are neighbours."""
    groups = range(keyed[0]), keyed, range(keyed[-1] + 1, target.ndim)
    # What each element of a slice takes in copies of its terms and of its results. A plain sum makes none.
    cost = 0
    if reduction.name == "prod" or reduction.alpha != 1 or not scratch.merges(source, *groups):
        cost += 2 * segments.picks.numel() * accumulator(source.dtype).itemsize
    if reduction.name != "sum" or not reduction.include_self or not scratch.merges(target, *groups):
        cost += 2 * segments.rows * accumulator(source.dtype).itemsize
    if not cost:
        _reduce_part(target, keyed, segments, source, reduction)
        return
    for part in scratch.parts(target.shape, [d for d in range(target.ndim) if d not in keyed], cost, target, source):
        _reduce_part(target[part], keyed, segments, source[part], reduction)


def _reduce_part(target: Tensor, keyed: list[int], segments: Segments, source: Tensor, reduction: _Reduction) -> None:
    sizes = target.shape
    outer = math.prod(sizes[: keyed[0]])
    inner = math.prod(sizes[keyed[-1] + 1 :])
    rows = target.reshape(outer, -1, inner)
    if reduction.alpha != 1:
        source = source * reduction.alpha
    _reduce_rows(rows, segments, source.reshape(outer, -1, inner), reduction.name, reduction.include_self)
    if rows.data_ptr() != target.data_ptr():
        target.copy_(rows.view(sizes))


def _cropped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.as_strided(shape, tensor.stride())


def _reduce_rows(rows: Tensor, segments: Segments, source: Tensor, reduce: str, include_self: bool) -> None:
    if reduce == "sum" and include_self:
        segment_add(rows, segments, source)
        return
    wide = accumulator(rows.dtype)
    counts = segments.offsets.diff()[:, None]
    if reduce == "prod":
        result = segment_product(segments, source)
        result = result * rows if include_self else result
    else:
        result = segment_sum(segments, source.to(torch.uint8) if source.dtype == torch.bool else source, wide)
        result = result.add_(rows) if include_self else result
    if reduce == "mean":
        result.div_((counts + include_self).clamp_(min=1), rounding_mode="floor" if wide == torch.int64 else None)
    torch.where(counts > 0, result.to(rows.dtype), rows, out=rows)


def _flat_places(index: Tensor, dim: int, shape: list[int]) -> Tensor:
    places = index.long() * math.prod(shape[dim + 1 :])
    for d, size in enumerate(index.shape):
        if d != dim:
            step = math.prod(shape[d + 1 :])
            places += torch.arange(0, size * step, step, device=index.device).view(-1, *[1] * (index.ndim - d - 1))
    return places


def _keyed_dimensions(dim: int, index: Tensor) -> list[int]:
    shape = index.shape
    return [d for d, stride in enumerate(index.stride()) if d == dim or (stride and shape[d] > 1)]


def _keys(index: Tensor, keyed: list[int]) -> Tensor:
    shape, strides = index.shape, index.stride()
    return index.as_strided([shape[d] for d in keyed], [strides[d] for d in keyed])


def _is_large(target: Tensor) -> bool:
    """Whether PyTorch's kernel can be the quicker one at all."""
    return target.numel() * _ELEMENTS_A_VISIT > LARGE_TARGET


def _stock_is_faster(self: Tensor, dim: int, index: Tensor) -> bool:
    if not _is_large(self):
        return False
    keyed = _keyed_dimensions(dim, index)
    terms, places = math.prod(index.size(d) for d in keyed), math.prod(self.size(d) for d in keyed)
    if places <= _PLACES_A_TERM * terms or max(self.numel(), places * _ELEMENTS_A_VISIT) <= LARGE_TARGET:
        return False
    # PyTorch's deterministic kernel wraps negative indices around, where its atomic kernel raises.
    require_in_range(_keys(index, keyed), self.size(dim))
    return True


def _spread(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    """The index of an ``index_*`` call as ``scatter`` takes it, or None if the arguments do not fit together."""
    if not _agree(self, dim, index, source) or index.ndim > 1 or self.ndim != source.ndim:
        return None
    shape = list(_with_a_dimension(self).shape)
    shape[dim] = index.numel()
    if shape != list(_with_a_dimension(source).shape):
        return None
    strides = [0] * len(shape)
    strides[dim] = index.stride(0) if index.ndim else 0
    return index.as_strided(shape, strides)


def _fits(target: torch.Size, dim: int, index: torch.Size, source: torch.Size) -> bool:
    if not len(target) == len(index) == len(source):
        return False
    return all(size <= source[d] and (d == dim or size <= target[d]) for d, size in enumerate(index))


def _agree(self: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    ndim = max(self.ndim, 1)
    return (
        -ndim <= dim < ndim
        and index.dtype in _INDEX_DTYPES
        and self.dtype == source.dtype
        and self.dtype in _DTYPES
        and self.device == index.device == source.device
    )


def _with_a_dimension(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor.unsqueeze(0)


def _leave_alone(target: Tensor) -> None:
    pass
