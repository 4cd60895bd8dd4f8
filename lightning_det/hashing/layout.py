"""Where the logical bytes of an ordinary tensor lie in memory, and whether they may be read there."""

import functools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter, eq
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from lightning_det.hashing.definition import digest_header

# Matched exactly: any other subclass may keep its values somewhere other than its own storage.
ORDINARY_TYPES = frozenset({Tensor, torch.nn.Parameter})

_QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
_PROPERTIES: tuple[Any, ...] = (
    type,  # first, since the others can be read only from a tensor
    *map(attrgetter, ("dtype", "shape")),
    *(Tensor.stride, Tensor.get_device, Tensor.is_neg, Tensor.is_conj),
)


class Layout(NamedTuple):
    header: int
    nbytes: int
    span: int  # Bytes from the first element's start to the last one's end.
    run: int  # Bytes that are adjacent both in memory and in logical order.
    steps: tuple[tuple[int, int], ...]  # (count, stride in bytes) of the runs, innermost first; none if contiguous.
    itemsize: int
    is_complex: bool

    def is_stored(self, tensor: Tensor) -> bool:
        """Return whether the tensor's storage is large enough. FSDP shrinks those of parameters it is not using."""
        return tensor.storage_offset() * self.itemsize + self.span <= tensor.untyped_storage().nbytes()


class Likeness:
    """All that decides how some ordinary tensors are read, their addresses aside. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._properties = list(_properties(tensors))
        self._guard = _guard(tensors)

    def holds_for(self, tensors: Sequence[Any]) -> bool:
        if self._guard.check(*tensors):
            return True
        # The guard also minds what does not matter here, such as autocast, or one tensor that is listed twice.
        try:
            alike = all(map(eq, _properties(tensors), self._properties))
        except RuntimeError:
            return False  # A sparse or nested tensor has taken a place.
        if alike:
            self._guard = _guard(tensors)
        return alike


def _properties(tensors: Sequence[Tensor]) -> Iterator[list[object]]:
    return (list(map(read, tensors)) for read in _PROPERTIES)


def _guard(tensors: Sequence[Tensor]) -> Any:
    """The compiler's check of types, dispatch keys, dtypes, devices, shapes and strides, all in one call of C++."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def readable_layout(tensor: Tensor) -> Layout | None:
    """Return the layout if the tensor's values are exactly the bytes found from ``data_ptr()``, and there are some."""
    if type(tensor) not in ORDINARY_TYPES:
        return None
    try:
        layout = _layout(tensor.dtype, tensor.shape, tensor.stride())
        if layout is None or tensor.is_neg() or (layout.is_complex and tensor.is_conj()) or not tensor.data_ptr():
            return None
        return layout if layout.is_stored(tensor) else None
    except RuntimeError:
        # Sparse, nested and transformed tensors. Asking each tensor whether it is one would cost more.
        return None


def is_freed(tensor: Tensor) -> bool:
    layout = _layout(tensor.dtype, tensor.shape, tensor.stride())
    return layout is not None and not layout.is_stored(tensor)


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    if dtype in _QUANTIZED or 0 in shape:
        return None
    itemsize = dtype.itemsize
    merged = [(itemsize, 1)]
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        inner_count, inner_stride = merged[-1]
        if stride * itemsize == inner_count * inner_stride:
            merged[-1] = (inner_count * count, inner_stride)
        elif count > 1:
            merged.append((count, stride * itemsize))
    return Layout(
        header=digest_header(dtype_name(dtype), shape),
        nbytes=math.prod(shape) * itemsize,
        span=1 + sum((count - 1) * stride for count, stride in merged),
        run=merged[0][0],
        steps=tuple(merged[1:]),
        itemsize=itemsize,
        is_complex=dtype.is_complex,
    )
