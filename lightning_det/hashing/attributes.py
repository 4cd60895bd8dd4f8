"""The state that an arbitrary object keeps in ``__dict__`` and ``__slots__``, read without running its code."""

import contextlib
import struct
from types import FunctionType, MemberDescriptorType
from typing import Any

from lightning_det.hashing.class_caches import per_class

_POINTER_BYTES = struct.calcsize("P")
_METHOD_TYPES = (FunctionType, staticmethod, classmethod)


def attributes(value: object) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[slot.__name__] = slot.__get__(value)
    return found


def contents(value: object) -> dict[str, Any]:
    """Return the attributes without the caches, which tell only what has been read so far."""
    cached = _cached_properties(type(value))
    found = attributes(value).items()
    return {key: item for key, item in found if key not in cached and not (key[:1] == "_" and "cache" in key.lower())}


@per_class
def _cached_properties(kind: type) -> frozenset[str]:
    """Return the names of descriptors that an instance's attribute hides: ``cached_property`` and its likes."""
    members = ((name, type(member)) for base in kind.__mro__ for name, member in vars(base).items())
    return frozenset(
        name
        for name, sort in members
        if hasattr(sort, "__get__") and not hasattr(sort, "__set__") and sort not in _METHOD_TYPES
    )


def has_hidden_state(kind: type) -> bool:
    """Return whether instances are larger than their attributes explain, as those of extension types are."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__itemsize__ > 0 or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER_BYTES


@per_class
def _slots(kind: type) -> list[MemberDescriptorType]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [member for members in slotted for member in members.values() if isinstance(member, MemberDescriptorType)]
