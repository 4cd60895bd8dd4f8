"""The state that an arbitrary object keeps in ``__dict__`` and ``__slots__``, read without running its code."""

import contextlib
import functools
import struct
from types import MemberDescriptorType
from typing import Any

_POINTER_BYTES = struct.calcsize("P")


def attributes(value: object) -> dict[str, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[slot.__name__] = slot.__get__(value)
    return found


def has_hidden_state(kind: type) -> bool:
    """Return whether instances are larger than their attributes explain, as those of extension types are."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__itemsize__ > 0 or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER_BYTES


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    slotted = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [member for members in slotted for member in members.values() if isinstance(member, MemberDescriptorType)]
