"""Finds the objects, generators above all, that a user's objects hold at any depth."""

import functools
import logging
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_det.objects.generators import GENERATOR_TYPES, HOST_GENERATORS

# A longer container is taken for data: its first items are searched, and one item of each further type.
_LONGEST_SEARCHED = 1024
_SAMPLED_ITEMS = 32
_DEEPEST = 48
_LEAVES = (
    *(type(None), bool, int, float, complex, str, bytes, range, set, frozenset),
    *(torch.Tensor, np.ndarray, np.generic, type, types.ModuleType, logging.Logger, logging.Handler),
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

Step = tuple[Callable[[Any, Any], Any], Any]


@dataclass(frozen=True)
class Path:
    """The way to an object, so that a replacement put in its place is found too."""

    root: Any
    steps: tuple[Step, ...] = ()

    def resolve(self) -> Any:
        return functools.reduce(lambda value, step: step[0](value, step[1]), self.steps, self.root)


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any, Path]]:
    """Yields each reachable object once, under the shortest name that a user would write for it."""
    seen: dict[int, Any] = {}
    queue = deque((name, root, Path(root)) for name, root in roots.items())
    while queue:
        name, value, path = queue.popleft()
        if id(value) in seen or _is_leaf(value):
            continue
        seen[id(value)] = value
        yield name.removeprefix("."), value, path
        if len(path.steps) < _DEEPEST and not issubclass(type(value), GENERATOR_TYPES):
            queue.extend(
                (name + label, child, Path(path.root, (*path.steps, step)))
                for label, step, child in _children(value)
                if not _is_leaf(child) and not (isinstance(child, dict) and not dict.__len__(child))
            )


def find(roots: Mapping[str, Any], kinds: Any) -> dict[str, Any]:
    return {name: value for name, value, _ in walk(roots) if issubclass(type(value), kinds)}


def generator_paths(roots: Mapping[str, Any]) -> dict[str, Path]:
    return {name: path for name, value, path in walk(roots) if is_private_generator(value)}


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    return {name: path.resolve() for name, path in generator_paths(roots).items()}


def is_private_generator(value: Any) -> bool:
    kind = type(value)
    if not issubclass(kind, GENERATOR_TYPES) or issubclass(kind, random.SystemRandom):
        return False
    return not any(value is shared for shared in (*HOST_GENERATORS.values(), *torch.cuda.default_generators))


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _is_leaf(value: Any) -> bool:
    kind: type = type(value)
    return _is_leaf_type(kind)


@functools.lru_cache(maxsize=4096)
def _is_leaf_type(kind: type) -> bool:
    if any(base.__name__ in ("Trainer", "Logger") and "lightning" in str(base.__module__) for base in kind.__mro__):
        return True
    return issubclass(kind, _LEAVES) or str(kind.__module__).startswith("lightning_det.")


def _children(value: Any) -> Iterator[tuple[str, Step, Any]]:
    kind: type = type(value)
    if issubclass(kind, dict):
        for number, (key, item) in _searched(list(dict.items(value)), dict.values(value)):
            yield f"[{key if isinstance(key, str | int) else number!r}]", (dict.__getitem__, key), item
    elif issubclass(kind, list | tuple | deque):
        for number, item in _searched(value, value):
            yield f"[{number}]", (operator.getitem, number), item
    elif kind is types.FunctionType:
        yield from _captured_by(value)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield "", (getattr, "__self__"), value.__self__
    elif kind is functools.partial:
        yield from ((f".{part}", (getattr, part), getattr(value, part)) for part in ("func", "args", "keywords"))
    for name, item in list(attributes_of(value).items()):
        if name not in _MODULE_TABLES or not issubclass(kind, torch.nn.Module):
            yield f".{name}", (getattr, name), item
        elif name == "_modules":
            yield from ((f".{key}", (getattr, key), module) for key, module in item.items())
    yield from _reached_through_class(value)


def _searched(items: Any, values: Any) -> Iterator[tuple[int, Any]]:
    if len(items) <= _LONGEST_SEARCHED:
        yield from enumerate(items)
        return
    kinds = list(map(type, values))
    numbers = {*range(_SAMPLED_ITEMS), *map(kinds.index, set(kinds))}
    if any(find_generators({"": items[number]}) for number in numbers if number < 2):
        numbers = set(range(len(items)))
    yield from ((number, items[number]) for number in sorted(numbers))


def _read(_: Any, source: Callable[[], Any]) -> Any:
    return source()


def _captured_by(function: Any) -> Iterator[tuple[str, Step, Any]]:
    """What a function closes over and, unless it is a library's, the module-level objects that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f".{name}", (_read, functools.partial(getattr, cell, "cell_contents")), cell.cell_contents
        except ValueError:  # not bound yet
            continue
    if function.__defaults__:
        yield ".__defaults__", (getattr, "__defaults__"), function.__defaults__
    if _is_users(function):
        scope = function.__globals__
        for name in filter(scope.__contains__, _names_in(function.__code__)):
            yield f".{name}", (_read, functools.partial(scope.get, name)), scope[name]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_users(function: Any) -> bool:
    package = str(function.__module__).partition(".")[0]
    installed = "-packages" in function.__code__.co_filename
    return not installed and package != "lightning_det" and package not in sys.stdlib_module_names


def _reached_through_class(value: Any) -> Iterator[tuple[str, Step, Any]]:
    kind: type = type(value)
    for owner, name in _class_members(kind):
        member = vars(owner).get(name)
        if isinstance(member, types.MemberDescriptorType):
            try:
                yield f".{name}", (getattr, name), member.__get__(value)
            except AttributeError:  # an empty slot
                continue
        elif isinstance(member, types.FunctionType):
            yield from _captured_by(member)
        else:
            yield f".{name}", (_read, functools.partial(getattr, owner, name)), member


@functools.lru_cache(maxsize=4096)
def _class_members(kind: type) -> list[tuple[type, str]]:
    """Slots, generators shared by a class (as MONAI's transforms have) and the methods that the user wrote."""
    return [
        (owner, name)
        for owner in kind.__mro__
        for name, member in vars(owner).items()
        if issubclass(type(member), GENERATOR_TYPES)
        or (type(member) is types.MemberDescriptorType and "__slots__" in vars(owner))
        or (type(member) is types.FunctionType and _is_users(member))
    ]
