"""Digests of the values that a baseline does not enter: arrays and leaves. They are equal in every process."""

import datetime
import functools
import gc
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from lightning_det.hashing import fingerprint
from lightning_det.objects import rngs
from lightning_det.objects.in_place import is_cell
from lightning_det.objects.members import SCALARS, attributes_of, sampled_positions
from lightning_det.objects.owners import is_from
from lightning_det.objects.search import is_private_rng

_SAMPLED_ELEMENTS = 4096
_MOST_ROWS = 10_000
_SHOWN_BY_REPR = (
    *(numbers.Number, np.generic, Enum, PurePath, range, itertools.count, torch.dtype, torch.device, type),
    *(datetime.date, datetime.time, datetime.timedelta, str, bytes, bytearray),
)


def digest_of_parts(*parts: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode(errors="backslashreplace"))


def layout_of(array: Any) -> tuple[Any, ...]:
    return tuple(array.shape), str(array.dtype)


def is_readable(array: Any) -> bool:
    """False for an array that a file backs, which reading would load, and for a sharded model's freed views."""
    if isinstance(array, np.ndarray):
        return not (isinstance(array, np.memmap) or isinstance(array.base, np.memmap))
    if type(array) not in (torch.Tensor, torch.nn.Parameter) or array.layout != torch.strided:
        return not torch.nn.parameter.is_lazy(array)
    storage = array.untyped_storage()
    return not (array.is_meta or array.is_nested or storage.filename) and storage.nbytes() >= min(array.numel(), 1)


def size_of(array: Any) -> int:
    """An array's size in bytes."""
    return array.nbytes if isinstance(array, np.ndarray) else array.numel() * array.element_size()


def digest_of_array(array: Any, *, is_sampled: bool) -> int:
    if not is_readable(array):
        return 0
    if not is_sampled or type(array) not in (np.ndarray, torch.Tensor, torch.nn.Parameter):
        return fingerprint(array)
    if isinstance(array, np.ndarray):
        return fingerprint([array.shape, array.flat[sampled_positions(array.size, _SAMPLED_ELEMENTS)]])
    if array.layout != torch.strided:
        return fingerprint(array)
    positions = np.unravel_index(sampled_positions(array.numel(), _SAMPLED_ELEMENTS), array.shape)
    return fingerprint([list(array.shape), array.detach()[tuple(map(torch.from_numpy, positions))]])


def digest_of_leaf(value: Any) -> int:
    """A leaf is anything but a scalar, an array, a container or a holder. Of a handle, only the class counts."""
    with suppress(Exception):  # another thread is changing the value, or it cannot be read
        return digest_of_parts(type(value).__name__, _visible_part(value))
    return digest_of_parts(type(value).__name__)


def _visible_part(value: Any) -> Any:
    kind: type = type(value)
    if is_private_rng(value):
        return rngs.digest(value)
    if is_cell(value):
        return value.value
    if issubclass(kind, _SHOWN_BY_REPR):
        return repr(value)
    if issubclass(kind, set | frozenset):
        return len(value), sum(map(digest_of_parts, _scalars_among(value))) if len(value) <= _SAMPLED_ELEMENTS else 0
    if kind is np.ndarray:
        return value.shape, _scalars_among(value.flat[sampled_positions(value.size)])
    if is_from(("pandas",), "NDFrame", value):
        return value.shape, fingerprint(
            value if len(value) <= _MOST_ROWS else value.iloc[sampled_positions(len(value))]
        )
    if kind is functools.partial:
        return _visible_part(value.func), _scalars_among([*value.args, *value.keywords.values()])
    if kind is types.FunctionType:
        return value.__qualname__, _scalars_among([cell.cell_contents for cell in value.__closure__ or ()])
    if kind in (types.MethodType, types.BuiltinFunctionType):
        return value.__qualname__
    return _position_of(value) if is_opaque_iterator(value) else None


def _position_of(iterator: Any) -> Any:
    """As much of an iterator's position as can be read without moving it."""
    if isinstance(iterator, types.GeneratorType):
        variables = inspect.getgeneratorlocals(iterator).values()
        inner = _position_of(iterator.gi_yieldfrom) if iterator.gi_yieldfrom is not None else None
        # The iterator of a `for` loop is in no variable, and only the garbage collector sees it.
        held = {id(item): item for item in (*variables, *gc.get_referents(iterator)) if is_opaque_iterator(item)}
        return inner, _scalars_among(variables), list(map(_position_of, held.values()))
    return operator.length_hint(iterator), attributes_of(iterator).get("_num_yielded")


def hides_its_position(value: Any) -> bool:
    """True for an iterator such as `cycle`, `zip` or `map`. Nothing shows whether it moved, so it counts as changed."""
    shows_it = hasattr(type(value), "__length_hint__") or isinstance(value, types.GeneratorType | itertools.count)
    return is_opaque_iterator(value) and not (shows_it or attributes_of(value))


def _scalars_among(values: Any) -> list[Any]:
    return [value for value in list(values) if type(value) in SCALARS]


def is_opaque_iterator(value: Any) -> bool:
    """Whether it is an iterator other than a file, which a program opens again by itself."""
    return issubclass(type(value), Iterator) and not hasattr(type(value), "fileno")
