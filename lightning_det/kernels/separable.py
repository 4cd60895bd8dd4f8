"""The backward pass of a linear map that treats each axis on its own, such as pooling, resizing or padding.

A family describes one axis of its forward pass by its taps. The backward pass applies their transpose along each axis
in turn, as a segment sum: each input element collects its own terms, so nothing is added atomically. Unlike a product
with a dense matrix, this costs the same as the taps, ignores TF32 and keeps an infinite gradient local.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels import scratch
from lightning_det.kernels.segments import Segments, accumulator, segment_sum, transposed

# The tables of axes up to this length are built once on the host. Longer ones are built on the device at each call.
LONGEST_CACHED = 8192
_TABLES_ON_HOST = 512
_TABLES_ON_DEVICES = 64
_DEFAULT_STREAM = 0

# A CUDA graph reads its tables at every replay, so they must outlive the cache.
_captured: dict[int, Tensor] = {}


class Taps(NamedTuple):
    """Output i is ``sum(weights[i] * input[positions[i]])``. A position equal to the input's size is no tap."""

    positions: Tensor
    weights: Tensor | None


class Axis(NamedTuple):
    """``taps(outputs, size, *options)`` gets the outputs' numbers as a column, and the input's size."""

    taps: Callable[..., Taps]
    options: tuple[Hashable, ...] = ()


class _Table(NamedTuple):
    words: Tensor
    terms: int
    longest: int


def pull_back(grad: Tensor, shape: Sequence[int], axes: Sequence[Axis], channels_last: bool = False) -> Tensor:
    """The gradient of an input of ``shape``, whose last dimensions ``axes`` describe."""
    layout = memory_format(len(shape), channels_last)
    if not (grad.numel() and math.prod(shape)):
        return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout).zero_()
    dtype, wide = grad.dtype, accumulator(grad.dtype)
    along = dict(enumerate(axes, len(shape) - len(axes)))
    # The last axis cannot be read in vectors, so it is handled when the tensor is smallest.
    shrinking = [dim for dim in along if grad.size(dim) >= shape[dim]]
    order = shrinking + [dim for dim in reversed(along) if dim not in shrinking]

    tables = {dim: _segments(along[dim], shape[dim], grad.size(dim), wide.to_real(), grad.device) for dim in order}

    def of_planes(planes: Tensor) -> Tensor:
        planes = planes.movedim(1, -1) if channels_last else planes
        for dim, segments in tables.items():
            at = dim - channels_last
            before, after = planes.shape[:at], planes.shape[at + 1 :]
            planes = planes.reshape(math.prod(before), -1, math.prod(after))
            planes = segment_sum(segments, planes, dtype if dim == order[-1] else wide).view(*before, -1, *after)
        return planes.movedim(-1, 1) if channels_last else planes

    # A plane's scratch: the results of all axes but the last, and a copy of a gradient that has another layout.
    elements = math.prod(grad.shape[-len(axes) :])
    cost = 0 if grad.is_contiguous(memory_format=layout) else elements * dtype.itemsize
    for dim in order[:-1]:
        elements = elements // grad.size(dim) * shape[dim]
        cost += elements * wide.itemsize
    return scratch.by_planes(of_planes, [grad], shape, len(axes), cost, layout)


def is_channels_last(tensor: Tensor, spatial: int) -> bool:
    """Whether PyTorch would give a result like ``tensor`` the channels-last format."""
    batched = spatial > 1 and tensor.ndim == spatial + 2
    return batched and torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def _segments(axis: Axis, size: int, outputs: int, dtype: torch.dtype, device: torch.device) -> Segments:
    if max(size, outputs) > LONGEST_CACHED:
        return _transpose(axis, size, outputs, dtype, device)
    # Elsewhere, tables kept on the device would be shared by streams, or leak into the pool of a CUDA graph.
    is_kept = device.type != "cuda" or torch._C._cuda_getCurrentRawStream(device.index) == _DEFAULT_STREAM
    return (_kept if is_kept else _uploaded)(axis, size, outputs, dtype, device)


def _uploaded(axis: Axis, size: int, outputs: int, dtype: torch.dtype, device: torch.device) -> Segments:
    on_cuda = device.type == "cuda"
    words, terms, longest = _table(axis, size, outputs, dtype, on_cuda)
    if on_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(words)] = words
    offsets, picks, weights = words.to(device, non_blocking=True).tensor_split((size + 1, size + 1 + terms))
    return Segments(offsets, picks, weights.view(dtype)[:terms] if len(weights) else None, longest)


_kept = lru_cache(_TABLES_ON_DEVICES)(_uploaded)


@lru_cache(_TABLES_ON_HOST)
def _table(axis: Axis, size: int, outputs: int, dtype: torch.dtype, pinned: bool) -> _Table:
    offsets, picks, weights, _ = _transpose(axis, size, outputs, dtype, torch.device("cpu"))
    terms = int(offsets[-1])
    parts = [offsets, picks[:terms]]
    if weights is not None and terms:
        parts.append(torch.nn.functional.pad(weights[:terms], (0, terms % 2)).view(torch.int64))
    words = torch.cat(parts)
    return _Table(words.pin_memory() if pinned else words, terms, int(offsets.diff().max()))


def _transpose(axis: Axis, size: int, outputs: int, dtype: torch.dtype, device: torch.device) -> Segments:
    positions, weights = axis.taps(torch.arange(outputs, device=device)[:, None], size, *axis.options)
    return transposed(positions, None if weights is None else weights.to(dtype).expand_as(positions), size)
