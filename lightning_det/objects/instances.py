"""Takes plain objects and named tuples apart, and builds them again without running any of their code."""

import sys
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from lightning_det.hashing.class_caches import per_class
from lightning_det.objects.members import attributes_of, builtin_base, fields_of, slots_of
from lightning_det.objects.owners import is_standard_class


@per_class
def is_buildable(kind: type) -> bool:
    """Whether an instance can be rebuilt from its items and attributes alone.

    A class with `__del__` is refused, as a forged checkpoint could have it act on attributes of the forger's choice.
    """
    if kind in (Namespace, SimpleNamespace):
        return True
    if hasattr(kind, "__del__") or issubclass(kind, type):
        return False
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    if is_standard_class(kind):
        return False
    return (
        any(kind.__new__ is base.__new__ for base in (object, dict, list))
        and kind.__reduce_ex__ is object.__reduce_ex__
    )


def parts_of(value: Any) -> tuple[Any, dict[str, Any]]:
    """The object's items, or None if it is no container, and its attributes."""
    base = builtin_base(type(value))
    if base is dict:
        return dict(dict.items(value)), fields_of(value)
    return list(value) if base else None, fields_of(value)


def built(kind: type, items: Any, attributes: dict[str, Any]) -> Any:
    if not is_buildable(kind):
        raise KeyError(kind.__name__)
    value: Any = tuple.__new__(kind, items) if issubclass(kind, tuple) else kind.__new__(kind)
    if isinstance(value, dict):
        dict.update(value, items)
    elif isinstance(value, list):
        list.extend(value, items)
    for name, item in attributes.items():
        if name in slots_of(kind):
            object.__setattr__(value, name, item)
        else:
            attributes_of(value)[name] = item
    return value


def class_named(module: str, name: str, base: type = object) -> Any:
    """Finds a class that this process has defined, even inside a function. It imports nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    if isinstance(found, type) and issubclass(found, base):
        return found
    return _latest_subclass(base, module, name)


_FOUND: dict[tuple[str, str], type] = {}


def _latest_subclass(base: type, module: str, name: str) -> type:
    """A function defines its classes anew at each call, so an earlier result only tells below which class to look."""
    earlier = _FOUND.get((module, name))
    waiting = [earlier.__base__ or base if earlier and issubclass(earlier, base) else base]
    for kind in waiting:
        subclasses: list[type] = type.__subclasses__(kind)
        if matches := [item for item in subclasses if (item.__module__, item.__qualname__) == (module, name)]:
            _FOUND[module, name] = matches[-1]
            return matches[-1]
        waiting += subclasses
    raise KeyError(f"{module}.{name}")
