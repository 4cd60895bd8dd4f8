"""Spares reading Python's and NumPy's global generators again, when nothing has drawn from them.

Both hand out their state as 624 Python integers. That measures 28 and 89 microseconds, in each step and for each keyed
batch, beside 750 for a whole step of one layer. So this compares the objects' memory instead.
"""

import _random
import ctypes
import random
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_PYTHON, _NUMPY = random._inst, np.random.mtrand._rand
_HEADER = object.__basicsize__


def _memory(value: object, kind: type) -> bytes:
    return ctypes.string_at(id(value) + _HEADER, kind.__basicsize__ - _HEADER)


def _image(generator: Any) -> Any:
    """These objects hold their whole state in place, so equal bytes mean an equal state, whatever the layout."""
    if generator is _PYTHON:
        return _memory(generator, _random.Random), vars(generator)["gauss_next"]
    if generator is _NUMPY and type(bits := generator._bit_generator) is np.random.MT19937:
        return _memory(generator, np.random.RandomState), _memory(bits, np.random.MT19937)
    return None


def cached_while_unchanged(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """For a function of a generator's state. Callers share its result, and must not change it."""
    latest: dict[int, tuple[Any, T]] = {}

    @wraps(read)
    def cached(generator: Any) -> T:
        if (image := _image(generator)) is None:
            return read(generator)
        known = latest.get(id(generator))
        if known is None or known[0] != image:
            known = latest[id(generator)] = image, read(generator)
        return known[1]

    return cached
