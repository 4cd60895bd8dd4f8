"""Reads and assigns the variables of a function that is running."""

import ctypes
import inspect
import sys
from types import FrameType
from typing import Any

_REFERENCES_OF_AN_UNSHARED_COPY = 3  # the frame's, ours and the counting call's


def _has_a_copy(frame: FrameType) -> bool:
    """Before Python 3.13, a function's `f_locals` is a copy: the dict that `locals()` gives, filled again."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED) and sys.version_info < (3, 13)


def own_variables(frame: FrameType) -> dict[str, Any]:
    """At a module's top level, its globals."""
    if _has_a_copy(frame) and "locals" in frame.f_code.co_names:  # reading would change the script's dict
        return {}
    own = frame.f_locals
    variables = dict(own)
    if _has_a_copy(frame) and sys.getrefcount(own) == _REFERENCES_OF_AN_UNSHARED_COPY:
        own.clear()  # or the copy would keep its values alive
    return variables


def assign(frame: FrameType, name: str, value: Any) -> None:
    """To the function's own variable of that name, or else to the global."""
    own = frame.f_locals
    if name not in own:
        frame.f_globals[name] = value
        return
    own[name] = value
    if _has_a_copy(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
