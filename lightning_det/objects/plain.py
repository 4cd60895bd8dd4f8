"""Copies values into plain data, which loads with `weights_only=True` and without this package, and back."""

import copy
import functools
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_det.fingerprint import fingerprint
from lightning_det.objects.generators import GENERATOR_TYPES, get_state, set_state

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (OrderedDict, Counter)}
_BY_TEXT: dict[type, Any] = {datetime: datetime.isoformat, complex: repr, torch.dtype: str, torch.device: str}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_DEEPEST = 32
_FRUGAL_PARTS = 32_768
_PARTS_OF_A_TENSOR = 64


class NotPlainError(Exception):
    """The value holds something that has no plain form, or is larger than allowed."""


def pack(
    value: Any, limit: float = float("inf"), refer: Callable[[Any], Any] | None = None, *, frugal: bool = False
) -> Any:
    """A copy of at most `limit` bytes. Lists, dicts and scalars stay as they are; all else is a tagged tuple.

    `refer` may give a "reference" to stand for a value, which `unpack` then hands to `resolve`. A `frugal` copy is
    refused at once where the value has so many parts that copying and saving them would take long.
    """
    try:
        return _Packer(limit, refer, _FRUGAL_PARTS if frugal else float("inf")).pack(value, 0)
    except RuntimeError as error:  # another thread is changing it, or references lead in a circle
        raise NotPlainError(f"it cannot be read ({error})") from error


class _Packer:
    def __init__(self, limit: float, refer: Callable[[Any], Any] | None, parts: float) -> None:
        self._left, self._refer, self._parts_left = limit, refer, parts

    def _spend(self, size: int, parts: int = 0) -> None:
        self._left -= size
        self._parts_left -= parts
        if self._left < 0 or self._parts_left < 0:
            raise NotPlainError("it is too large")

    def _items(self, items: Any, depth: int) -> list[Any]:
        self._spend(8 * len(items))
        if _SCALARS.issuperset(map(type, items)):
            return list(items)
        self._spend(0, len(items))
        items = list(items)
        return [self.pack(item, depth + 1) for item in items]

    def pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if depth > _DEEPEST:
            raise NotPlainError("it is nested too deeply")
        if self._refer and (reference := self._refer(value)):
            return reference
        if kind is list:
            return self._items(value, depth)
        if kind is dict:
            self._spend(8 * len(value))
            value = value.copy()
            return dict(zip(map(_as_key, self._items(value, depth)), self._items(value.values(), depth), strict=True))
        if kind in _MAPPINGS.values():
            return kind.__name__, self.pack(dict(value.items()), depth)
        if kind in _BY_TEXT:
            return kind.__name__, _BY_TEXT[kind](value)
        if isinstance(value, Enum) and "<locals>" not in kind.__qualname__:
            return "enum", kind.__module__, kind.__qualname__, value.name
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", value.default_factory.__name__, self.pack(dict(value), depth)
        if kind in _SEQUENCES.values():
            return kind.__name__, self._items(value, depth)
        if kind is range:
            return "range", value.start, value.stop, value.step
        if kind is deque:
            return "deque", self._items(value, depth), value.maxlen
        if kind is bytes:
            self._spend(len(value))
            return "bytes", value.hex()
        if isinstance(value, Path):
            return "path", str(value)
        if kind is torch.Tensor:
            self._spend(value.numel() * value.element_size() + 256, _PARTS_OF_A_TENSOR)
            return "tensor", value.detach().clone(), value.device.type != "cpu"
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
            self._spend(value.nbytes, _PARTS_OF_A_TENSOR)
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return "array", raw, value.dtype.str, list(value.shape) if kind is np.ndarray else None
        if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
            return "generator", _generator_kind(value), self.pack(get_state(value), depth)
        raise NotPlainError(f"it holds a {kind.__name__}")


def _as_key(packed: Any) -> Any:
    if isinstance(packed, tuple) and packed[0] == "tuple":
        return "tuple", tuple(map(_as_key, packed[1]))
    if type(packed) not in _SCALARS:
        raise NotPlainError("it has a key that is no scalar or tuple")
    return packed


def _generator_kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return "torch" if generator.device.type == "cpu" else "accelerator"
    return next(kind.__name__ for kind in GENERATOR_TYPES if isinstance(generator, kind))


def _new_generator(kind: str, state: Any, device: torch.device) -> Any:
    generator: Any
    if kind in ("torch", "accelerator"):
        generator = torch.Generator("cpu" if kind == "torch" else device)
    elif kind == "Random":
        generator = random.Random()
    else:
        algorithms: dict[str, Any] = {
            algorithm.__name__: algorithm for algorithm in np.random.BitGenerator.__subclasses__()
        }
        bits = algorithms[state["bit_generator"]]()
        generator = {"Generator": np.random.Generator(bits), "RandomState": np.random.RandomState(bits)}.get(kind, bits)
    set_state(generator, state)
    return generator


def unpack(packed: Any, device: torch.device, resolve: Callable[..., Any] | None = None) -> Any:
    """The value that was packed. Tensors that were on an accelerator go to `device`."""
    if isinstance(packed, list):
        return [item if type(item) in _SCALARS else unpack(item, device, resolve) for item in packed]
    if isinstance(packed, dict):
        return {unpack(key, device): unpack(item, device, resolve) for key, item in packed.items()}
    if not isinstance(packed, tuple):
        return packed
    match packed:
        case "tensor", tensor, on_accelerator:
            return tensor.to(device if on_accelerator else "cpu", copy=True)
        case "number", digits, dtype, on_accelerator:
            raw = torch.tensor(list(bytes.fromhex(digits)), dtype=torch.uint8)
            return raw.view(getattr(torch, dtype))[0].to(device if on_accelerator else "cpu", copy=True)
        case "array", raw, dtype, shape:
            array = np.frombuffer(raw.numpy().tobytes(), np.dtype(dtype)).copy()
            return array[0] if shape is None else array.reshape(shape)
        case "generator", kind, state:
            return _new_generator(kind, unpack(state, device), device)
        case "defaultdict", factory, items:
            return defaultdict(_FACTORIES[factory], unpack(items, device, resolve))
        case "deque", items, longest:
            return deque(unpack(items, device, resolve), longest)
        case "bytes", digits:
            return bytes.fromhex(digits)
        case "path", text:
            return Path(text)
        case "OrderedDict" | "Counter" as name, items:
            return _MAPPINGS[name](unpack(items, device, resolve))
        case "range", *bounds:
            return range(*bounds)
        case "datetime", text:
            return datetime.fromisoformat(text)
        case "complex", text:
            return complex(text)
        case "dtype", text:
            return _constant(torch, text.removeprefix("torch."), torch.dtype)
        case "device", text:
            return torch.device(text)
        case "enum", module, kind, name:
            return _constant(sys.modules[module], f"{kind}.{name}", Enum)
        case "reference", *reference if resolve:
            return resolve(*reference)
        case "unpacked", value:
            return value
    return _SEQUENCES[packed[0]](unpack(list(packed[1]), device, resolve))


def _constant(module: Any, path: str, kind: type) -> Any:
    """Never a function or a class, which a forged checkpoint could have called."""
    found = functools.reduce(lambda holder, name: getattr(holder, name, None), path.split("."), module)
    if not isinstance(found, kind):
        raise KeyError(path)
    return found


def pack_users_state(state: Any) -> Any:
    """For a `state_dict`: what has no plain form goes in as it is, as Lightning itself would store it."""
    try:
        return pack(state)
    except NotPlainError:
        return "unpacked", copy.deepcopy(state)


def for_storing(packed: Any) -> Any:
    """Packing leaves tensors on their device, so that it never waits for one. This fetches them, and saves room."""
    generators: dict[int, Any] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.cpu()
        if type(value) is dict:
            return {key: stored(item) for key, item in value.items()}
        if type(value) not in (list, tuple) or _SCALARS.issuperset(map(type, value)):
            return value
        match value:
            case tuple(("tensor", torch.Tensor() as tensor, bool(on_accelerator))) if _is_number(tensor):
                digits = bytes(tensor.cpu().reshape(1).view(torch.uint8).tolist()).hex()
                return "number", digits, str(tensor.dtype).removeprefix("torch."), on_accelerator
            case tuple(("generator", str(), _)):  # one object is stored once, however often it appears
                return generators.setdefault(fingerprint(value), value)
        return type(value)(map(stored, value))

    return stored(packed)


def _is_number(tensor: torch.Tensor) -> bool:
    """A stored tensor takes 300 bytes however small it is, and each logged value is several."""
    return tensor.ndim == 0 and tensor.layout == torch.strided and not tensor.is_quantized
