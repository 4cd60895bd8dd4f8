"""Says what the children of an object are: its items, its attributes, and what its functions refer to.

Every walk over the user's objects reads them through this module. The labels that `labelled_items` and
`labelled_members` give, and their order, make the names of generators. Those enter keys, so a change is a new format.
"""

import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from lightning_det.hashing.class_caches import per_class
from lightning_det.objects.owners import is_users_function
from lightning_det.objects.rngs import RNG_TYPES

NUMBERS = frozenset({type(None), bool, int, float})
SCALARS = NUMBERS | {str, bytes}
SAMPLE_SIZE = 32
# The dicts in which an `nn.Module` keeps what look like its attributes.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")

_MOST_ATTRIBUTES = 4096
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple})

Step = tuple[Callable[[Any, Any], Any], Any]  # `step[0](parent, step[1])` gives the child
Member = tuple[str, Step, Any]  # a label such as ".rng" or "[0]", the step to the child, and the child


@per_class
def builtin_base(kind: type) -> Any:
    """The builtin container that the class derives from, or None. Its methods bypass those of a subclass."""
    return next((base for base in (dict, list, tuple, deque) if issubclass(kind, base)), None)


def length_of(container: Any) -> int:
    return builtin_base(type(container)).__len__(container)


def items_of(container: Any) -> dict[Any, Any]:
    """A container's items by key or position, as a copy that no other thread can change."""
    base = builtin_base(type(container))
    if base is dict:
        return dict(list(container.items()))  # `dict.items` would miss the order of an OrderedDict
    return dict(enumerate(list(base.__iter__(container))))


def sample_of(container: Any) -> dict[Any, Any]:
    """Some of `items_of`, evenly spread. A dict or a deque gives its two ends, since its middle is slow to reach."""
    base = builtin_base(type(container))
    half = SAMPLE_SIZE // 2
    if base is dict:
        pairs = container.items()
        return dict([*islice(pairs, half), *islice(reversed(pairs), half)])
    positions = range(length_of(container))
    sampled = [*positions[:half], *positions[-half:]] if base is deque else sampled_positions(len(positions))
    return {number: base.__getitem__(container, number) for number in sampled}


def sampled_positions(length: int, count: int = SAMPLE_SIZE) -> list[int]:
    """At most `count` evenly spread positions, with the first and the last."""
    if length <= count:
        return list(range(length))
    return [number * (length - 1) // (count - 1) for number in range(count)]


def first_items(container: Any, count: int) -> list[Any]:
    """Copies the first items in one call of C code, during which no other thread can change the container."""
    return list(_first(container, count))


def first_kinds(container: Any, count: int) -> set[type]:
    """The classes of the first items. It makes no list of them, which would fetch each from memory twice."""
    return set(map(type, _first(container, count)))


def _first(container: Any, count: int) -> Iterator[Any]:
    base = builtin_base(type(container))
    return islice(dict.values(container) if base is dict else base.__iter__(container), count)


def attributes_of(value: Any) -> dict[str, Any]:
    """The object's own `__dict__`, not a copy. It is empty for an object that has none."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def fields_of(value: Any) -> dict[str, Any]:
    """A copy of the object's attributes, with its filled slots."""
    fields = attributes_of(value).copy()
    for name in slots_of(type(value)):
        with suppress(AttributeError):  # an empty slot
            fields[name] = object.__getattribute__(value, name)
    return fields


@per_class
def slots_of(kind: type) -> tuple[str, ...]:
    return tuple(name for owner in kind.__mro__ for name, member in vars(owner).items() if _is_slot(owner, member))


def _is_slot(owner: type, member: Any) -> bool:
    return type(member) is types.MemberDescriptorType and "__slots__" in vars(owner)


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables that a function closes over, by name."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not bound yet
            _ = cell.cell_contents
            cells[name] = cell
    return cells


def labelled_items(container: Any, count: int, is_wanted: Callable[[Any], bool]) -> Iterator[Member]:
    """The wanted ones among a container's first items. A key that is no string or integer is labelled by position."""
    items = first_items(container, count)
    keys = list(islice(dict.keys(container), count)) if issubclass(type(container), dict) else None
    for number, item in enumerate(items):
        if not is_wanted(item):
            continue
        if keys is None:
            yield f"[{number}]", (operator.getitem, number), item
        else:
            key = keys[number]
            yield f"[{key if isinstance(key, str | int) else number!r}]", (dict.__getitem__, key), item


def labelled_members(value: Any, is_leaf: Callable[[type], bool]) -> Iterator[Member]:
    """All that an object leads to, but for its items. Leaves and empty containers may be left out."""
    kind: type = type(value)
    if kind is types.FunctionType:
        yield from _captured_by(value, is_leaf)
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield "", (getattr, "__self__"), value.__self__
    elif kind is functools.partial:
        yield from ((f".{part}", (getattr, part), getattr(value, part)) for part in ("func", "args", "keywords"))
    for name, item in list(islice(attributes_of(value).items(), _MOST_ATTRIBUTES)):
        holds_nothing = not item if type(item) in _CONTAINERS else is_leaf(type(item))
        if holds_nothing:
            continue
        if name not in MODULE_TABLES or not issubclass(kind, torch.nn.Module):
            yield f".{name}", (getattr, name), item
        elif name == "_modules":
            yield from ((f".{key}", (getattr, key), module) for key, module in list(item.items()))
    if _class_members(kind):
        yield from _reached_through_class(value, is_leaf)


def _read(_: Any, source: Callable[[], Any]) -> Any:
    """The step to a child that does not lie in its parent, such as a global."""
    return source()


def _captured_by(function: types.FunctionType, is_leaf: Callable[[type], bool]) -> Iterator[Member]:
    """A function's closure and defaults and, if the user wrote it, the globals that it names."""
    for name, cell in cells_of(function).items():
        if not is_leaf(type(cell.cell_contents)):
            yield f".{name}", (_read, functools.partial(getattr, cell, "cell_contents")), cell.cell_contents
    if function.__defaults__:
        yield ".__defaults__", (getattr, "__defaults__"), function.__defaults__
    if is_users_function(function):
        scope = function.__globals__
        for name in _names_in(function.__code__):
            if name in scope and not is_leaf(type(scope[name])):
                yield f".{name}", (_read, functools.partial(scope.get, name)), scope[name]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names_in(item))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _reached_through_class(value: Any, is_leaf: Callable[[type], bool]) -> Iterator[Member]:
    kind: type = type(value)
    for owner, name in _class_members(kind):
        member = vars(owner).get(name)
        if isinstance(member, types.MemberDescriptorType):
            with suppress(AttributeError):  # an empty slot
                yield f".{name}", (getattr, name), member.__get__(value)
        elif isinstance(member, types.FunctionType):
            yield from _captured_by(member, is_leaf)
        else:
            yield f".{name}", (_read, functools.partial(getattr, owner, name)), member


@per_class
def _class_members(kind: type) -> list[tuple[type, str]]:
    """A class's slots, the generators that its instances share (as MONAI's transforms do), and the user's methods."""
    return [
        (owner, name)
        for owner in kind.__mro__
        for name, member in vars(owner).items()
        if issubclass(type(member), RNG_TYPES)
        or _is_slot(owner, member)
        or (type(member) is types.FunctionType and is_users_function(member))
    ]
