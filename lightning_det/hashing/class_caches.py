"""Caches of what follows from a class alone, which a run empties as it closes.

A class can hold a model: `weight_norm` and other parametrizations make one for each module, with the module in it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")

_caches: list[Any] = []


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class."""
    cached = functools.lru_cache(maxsize=4096)(function)
    _caches.append(cached)
    return cast("Callable[[type], T]", cached)


def forget_classes() -> None:
    for cached in _caches:
        cached.cache_clear()
