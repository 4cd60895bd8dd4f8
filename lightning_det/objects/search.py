"""Finds the objects, generators above all, that a user's objects hold. The search is bounded, and never fails.

Many objects of one class are taken for data, and only the first of them are searched. The names of generators enter
keys, so any change to what is found, or to its name, is a new format.
"""

import functools
import logging
import queue
import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_det.hashing.class_caches import per_class
from lightning_det.objects.members import (
    Member,
    Step,
    attributes_of,
    builtin_base,
    first_items,
    first_kinds,
    labelled_items,
    labelled_members,
    length_of,
)
from lightning_det.objects.owners import is_host_class
from lightning_det.objects.rngs import HOST_RNGS, RNG_TYPES, Rngs

_LONGEST_SEARCHED = 1024
_SAMPLED_ITEMS = 32
_MOST_NESTED_CONTAINERS = 256
_MOST_OF_ONE_TYPE = 1024
_MOST_OBJECTS = 32_768
_DEEPEST = 48
_LEAVES = (
    *(type(None), bool, int, float, complex, str, bytes, range, set, frozenset, queue.Queue, _BaseDataLoaderIter),
    *(torch.Tensor, np.ndarray, np.generic, type, types.ModuleType, logging.Logger, logging.Handler),
)


class Route(NamedTuple):
    """The steps from a root to an object. Following them again also finds an object that has replaced it."""

    root: Any
    steps: tuple[Step, ...] = ()

    def resolve(self) -> Any:
        return functools.reduce(lambda value, step: step[0](value, step[1]), self.steps, self.root)


def walk(roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> Iterator[tuple[str, Any, Route]]:
    """Yields each reachable object once, under the shortest name that a user would write for it."""
    return _Walk({id(value): value for value in skipped}).run(roots)


def find(roots: Mapping[str, Any], kinds: Any, skipped: Iterable[Any] = ()) -> dict[str, Any]:
    return {name: value for name, value, _ in walk(roots, skipped) if issubclass(type(value), kinds)}


def find_rngs(roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> Rngs:
    return {name: value for name, value, _ in walk(roots, skipped) if is_private_rng(value)}


class RngSearch:
    """A search that is repeated in each epoch. It goes through a long container without generators only once."""

    def __init__(self) -> None:
        self._without_rngs: set[tuple[int, type]] = set()

    def paths(self, roots: Mapping[str, Any]) -> dict[str, Route]:
        found = {}
        long_containers = {}
        for name, value, path in _Walk({}, skips_items_of=self._had_no_rngs).run(roots):
            if is_private_rng(value):
                found[name] = path
            elif identity := _identity_if_long(value):
                long_containers[identity] = name
        self._without_rngs = {
            identity for identity, name in long_containers.items() if not any(rng.startswith(name) for rng in found)
        }
        return found

    def rngs(self, roots: Mapping[str, Any]) -> Rngs:
        return {name: path.resolve() for name, path in self.paths(roots).items()}

    def _had_no_rngs(self, container: Any) -> bool:
        return _identity_if_long(container) in self._without_rngs


def _identity_if_long(value: Any) -> tuple[int, type] | None:
    """A long container's id, with its first item's class in case another container has taken over the id."""
    if not builtin_base(type(value)) or length_of(value) <= _SAMPLED_ITEMS:
        return None
    return id(value), type(first_items(value, 1)[0])


def is_private_rng(value: Any) -> bool:
    """Whether it is a generator other than the global ones of Python, NumPy and torch."""
    if not _is_rng(type(value)):
        return False
    return not any(value is shared for shared in (*HOST_RNGS.values(), *torch.cuda.default_generators))


@per_class
def _is_rng(kind: type) -> bool:
    return issubclass(kind, RNG_TYPES) and not issubclass(kind, random.SystemRandom)


@per_class
def _is_leaf(kind: type) -> bool:
    return issubclass(kind, _LEAVES) or is_host_class(kind)


@per_class
def _room_for(kind: type) -> int:
    """How many objects of the class one walk enters."""
    if _is_leaf(kind):
        return 0
    if issubclass(kind, (torch.nn.Module, Dataset, *RNG_TYPES)):
        return _MOST_OBJECTS
    return _MOST_NESTED_CONTAINERS if builtin_base(kind) else _MOST_OF_ONE_TYPE


class _Walk:
    """One breadth-first search. A trial is a short one, which tells whether a kind of item leads to generators."""

    def __init__(
        self, seen: dict[int, Any], *, is_trial: bool = False, skips_items_of: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._seen = seen
        self._is_trial = is_trial
        self._skips_items_of = skips_items_of
        self._counts: dict[type, int] = defaultdict(int)
        self._first_of: dict[type, Any] = {}
        self._holds_rng: dict[type, bool] = {}
        self._left = _LONGEST_SEARCHED // 8 if is_trial else _MOST_OBJECTS

    def run(self, roots: Mapping[str, Any]) -> Iterator[tuple[str, Any, Route]]:
        waiting = deque((name, root, Route(root)) for name, root in roots.items() if self._admits(root, is_item=False))
        while waiting:
            name, value, path = waiting.popleft()
            yield name.removeprefix("."), value, path
            if len(path.steps) < _DEEPEST and not issubclass(type(value), RNG_TYPES):
                with suppress(Exception):  # another thread has changed the object, or it cannot be read
                    for label, step, child in self._admitted_from(value):
                        waiting.append((name + label, child, Route(path.root, (*path.steps, step))))

    def _has_room(self, kind: type) -> bool:
        return self._left > 0 and (self._counts[kind] < _room_for(kind) or self._first_holds_rng(kind))

    def _first_holds_rng(self, kind: type) -> bool:
        if kind not in self._holds_rng:
            attributes = list(attributes_of(self._first_of.get(kind)).values())
            self._holds_rng[kind] = any(map(is_private_rng, attributes))
        return self._holds_rng[kind]

    def _admits(self, value: Any, *, is_item: bool) -> bool:
        kind: type = type(value)
        if _is_leaf(kind) or id(value) in self._seen:
            return False
        if (base := builtin_base(kind)) is dict and not dict.__len__(value):
            return False
        if is_item or not base:  # a container in an attribute is no data, and is always entered
            if not self._has_room(kind):
                return False
            self._counts[kind] += 1
            self._first_of.setdefault(kind, value)
        self._seen[id(value)] = value
        self._left -= 1
        return True

    def _admitted_from(self, value: Any) -> Iterator[Member]:
        kind: type = type(value)
        if (base := builtin_base(kind)) and not self._skips_items_of(value):
            count = self._items_to_search(value, length_of(value))
            if any(map(self._has_room, filterfalse(_is_leaf, first_kinds(value, count)))):
                yield from labelled_items(value, count, self._admits_items())
        if kind is not base:  # a plain container has nothing but its items
            for member in labelled_members(value, _is_leaf):
                if self._admits(member[2], is_item=False):
                    yield member

    def _admits_items(self) -> Callable[[Any], bool]:
        """Makes the test for one container's items. Of many of one class it admits a few, unless they hold rngs."""
        counts: dict[type, int] = defaultdict(int)
        is_worth_it: dict[type, bool] = {}

        def admits(item: Any) -> bool:
            kind: type = type(item)
            counts[kind] += 1
            if counts[kind] > _SAMPLED_ITEMS and _room_for(kind) == _MOST_OF_ONE_TYPE:
                if kind not in is_worth_it:
                    is_worth_it[kind] = not self._is_trial and self._leads_to_rng([item])
                if not is_worth_it[kind]:
                    return False
            return self._admits(item, is_item=True)

        return admits

    def _leads_to_rng(self, items: list[Any]) -> bool:
        trial = _Walk(dict(self._seen), is_trial=True).run({str(number): item for number, item in enumerate(items)})
        return any(is_private_rng(value) for _, value, _ in trial)

    def _items_to_search(self, container: Any, length: int) -> int:
        if length <= _LONGEST_SEARCHED:
            return length
        if self._is_trial or not self._left:
            return _SAMPLED_ITEMS
        self._left = max(self._left - _LONGEST_SEARCHED // 8, 0)
        return self._left if self._leads_to_rng(first_items(container, 2)) else _SAMPLED_ITEMS
