"""The attributes of some objects at one moment, to tell later which have changed. Its cost ignores their sizes."""

import sys
import weakref
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from queue import Queue
from threading import Thread
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_det.objects.in_place import is_cell, refilled
from lightning_det.objects.members import attributes_of, per_class
from lightning_det.objects.search import walk

ABSENT: Any = object()
_FREED = object()
ITEMS = "[]"
SCALARS = frozenset({type(None), bool, int, float, str, bytes})

_LONGEST_COMPARED = 1024
# How many items count at each end of a container, by its depth. A dict with many keys has few for each of its values.
_SAMPLED, _SAMPLED_AMONG_MANY, _MANY_KEYS = (32, 4, 2), (2, 2), 64
_LARGEST_COPIED_BYTES = 8 * 2**20
# torchmetrics' objects, optimizers and schedulers have a `state_dict` that is saved.
_SAVED_ELSEWHERE = ("Metric", "Optimizer", "LRScheduler")
_TORCHS_OWN = frozenset({*vars(torch.nn.Module()), "_iterator", "_IterableDataset_len_called"} - {"_modules"})

Table = dict[Any, Any]
# A holder is an object, or a dict among its attributes, such as `hparams`. A dict is named as its attribute and `[]`.
Place = tuple[str, Any]


def holders_in(roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> dict[str, Any]:
    return {name: value for name, value, _ in walk(roots, skipped) if _may_hold_settings(type(value))}


def tables_of(holders: Mapping[str, Any]) -> dict[str, Table]:
    tables = {}
    for holder, value in holders.items():
        if (attributes := attributes_of(value)) or type(value).__dictoffset__:
            tables[holder] = attributes
            tables |= {f"{holder}.{name}{ITEMS}": item for name, item in _entries(attributes) if _is_table(item)}
    return tables


def owner_of(holder: str) -> str:
    """The object that a dict belongs to."""
    return holder.rpartition(".")[0] if holder.endswith(ITEMS) else holder


def spoken(place: Place) -> str:
    holder = place[0].removesuffix(f"._modules{ITEMS}")
    holder = f"self{holder}" if holder[:1] in ("", ".") else holder
    return f"{holder[:-2]}[{place[1]!r}]" if holder.endswith(ITEMS) else f"{holder}.{place[1]}"


@per_class
def _may_hold_settings(kind: type) -> bool:
    """A queue's counter or a thread's flag belongs to its process. Given to another, it could make that one hang."""
    if str(kind.__module__).partition(".")[0] in sys.stdlib_module_names or issubclass(kind, Queue | Thread):
        return issubclass(kind, Namespace | SimpleNamespace)
    return not any(base.__name__ in _SAVED_ELSEWHERE and base.__module__.startswith("torch") for base in kind.__mro__)


def _entries(table: Table) -> list[tuple[Any, Any]]:
    entries = list(islice(dict.items(table), 4 * _LONGEST_COMPARED))
    return [(name, value) for name, value in entries if type(name) in (str, int) and name not in _TORCHS_OWN]


def values_in(tables: Mapping[str, Table]) -> dict[Place, Any]:
    return {(holder, name): value for holder, table in tables.items() for name, value in _entries(table)}


def _is_table(value: Any) -> bool:
    """The order of an OrderedDict is state too, so it counts as one value."""
    if not issubclass(type(value), dict) or type(value) is OrderedDict or dict.__len__(value) > _LONGEST_COMPARED:
        return False
    return {str, int}.issuperset(map(type, list(dict.keys(value))))


def _sketch(value: Any, sampled: tuple[int, ...], depth: int = 0) -> Any:
    """Equal for a value that has not changed. Of a long container, it has the length and both ends."""
    kind: type = type(value)
    if kind in SCALARS:
        return kind, value
    with suppress(RuntimeError):  # an inference tensor, or a container that another thread is changing
        if issubclass(kind, torch.Tensor):
            return id(value), value._version
        if is_cell(value):
            return id(value), value.value
        if kind is np.ndarray:
            return id(value), value.flat[:_LONGEST_COMPARED].tobytes(), value.flat[-32:].tobytes()
        if issubclass(kind, set):
            return id(value), set.__len__(value)
        if issubclass(kind, dict) and depth < len(sampled):
            items = OrderedDict.items(value) if issubclass(kind, OrderedDict) else dict.items(value)
            return id(value), _contents(items, sampled, depth, pairs=True)
        if kind in (list, tuple, deque) and depth < len(sampled):
            return id(value), _contents(value, sampled, depth)
    return id(value), None


def _contents(items: Any, sampled: tuple[int, ...], depth: int, *, pairs: bool = False) -> Any:
    if not depth and len(items) <= _LONGEST_COMPARED and SCALARS.issuperset(map(type, whole := tuple(items))):
        return len(whole), whole
    count = sampled[depth]
    ends = [*islice(items, count), *(islice(reversed(items), count) if len(items) > count else ())]
    return len(items), [_sketch(part, sampled, depth + 1) for item in ends for part in (item if pairs else (item,))]


def _shallow_copy(value: Any) -> Any:
    kind: type = type(value)
    if kind in (list, set, deque, OrderedDict) or (kind is np.ndarray and value.nbytes <= _LARGEST_COPIED_BYTES):
        return value.copy()
    if kind is torch.Tensor and value.layout == torch.strided and value.nbytes <= _LARGEST_COPIED_BYTES:
        return value.detach().clone()
    return value


class _Weak(weakref.ref):
    """An iterator that has been replaced must be freed, or the threads and processes that it ends would live on."""


def _kept(value: Any) -> Any:
    if issubclass(type(value), Iterator):
        with suppress(TypeError):
            return _Weak(value)
    return value


def _taken(kept: Any) -> Any:
    if type(kept) is not _Weak:
        return kept
    return _FREED if (value := kept()) is None else value


class Baseline:
    def __init__(self, tables: Mapping[str, Table], *, undoable: bool = False) -> None:
        """An `undoable` one also copies containers, so that `undo` can take back changes within them."""
        self.tables = dict(tables)
        self.lists: dict[Place, list[Any]] = {}
        self._table_ids = set(map(id, tables.values()))
        self._earlier = {
            holder: {name: value if undoable else _kept(value) for name, value in _entries(table)}
            for holder, table in tables.items()
        }
        self._sketches = {place: self._sketch(place, value) for place, value in self.items()}
        self._copies = {place: _shallow_copy(value) for place, value in self.items()} if undoable else {}

    def note_as_built(self, earlier: "Baseline | None" = None) -> "Baseline":
        """Keeps the items of its lists. An object that `earlier` has too, as after a reload, counts from there."""
        self.lists = {place: value.copy() for place, value in self.items() if type(value) is list}
        names = {id(table): name for name, table in earlier.tables.items()} if earlier else {}
        for holder, table in self.tables.items():
            if earlier and (old := names.get(id(table))) is not None:
                for name in self._earlier[holder]:
                    self._sketches.pop((holder, name))
                    self.lists.pop((holder, name), None)
                self._earlier[holder] = earlier._earlier[old]
                for name in self._earlier[holder]:
                    self._sketches[holder, name] = earlier._sketches[old, name]
                    self.lists |= {(holder, name): earlier.lists[old, name]} if (old, name) in earlier.lists else {}
        return self

    def _sampled(self, place: Place) -> tuple[int, ...]:
        is_among_many = place[0].endswith(ITEMS) and len(self._earlier.get(place[0], ())) > _MANY_KEYS
        return _SAMPLED_AMONG_MANY if is_among_many else _SAMPLED

    def _sketch(self, place: Place, value: Any) -> Any:
        return (id(value), None) if id(value) in self._table_ids else _sketch(value, self._sampled(place))

    def items(self) -> Iterator[tuple[Place, Any]]:
        return (
            ((holder, name), _taken(kept)) for holder, table in self._earlier.items() for name, kept in table.items()
        )

    def earlier(self, place: Place) -> Any:
        return _taken(self._earlier.get(place[0], {}).get(place[1], ABSENT))

    def now(self, place: Place) -> Any:
        return dict.get(self.tables.get(place[0], {}), place[1], ABSENT)

    def changed(self) -> list[Place]:
        places: list[Place] = []
        for holder, table in self.tables.items():
            now = dict(_entries(table))
            places += [(holder, name) for name in self._earlier[holder].keys() - now.keys()]
            places += [(holder, name) for name, value in now.items() if self.differs((holder, name), value)]
        return places

    def differs(self, place: Place, value: Any) -> bool:
        return self._sketch(place, value) != self._sketches.get(place) or self.earlier(place) is _FREED

    def only_grew(self, place: Place) -> bool:
        """Whether it is the same list, with items added at its end."""
        value = self.now(place)
        if type(value) is not list or value is not self.earlier(place) or not (before := self._sketches[place][1]):
            return False
        return len(value) > before[0] and _contents(value[: before[0]], self._sampled(place), 0) == before

    def undo(self, places: Iterable[Place] | None = None) -> None:
        for place in self.changed() if places is None else places:
            if (earlier := self.earlier(place)) is not _FREED:
                assign(self.tables[place[0]], place[1], refilled(earlier, self._copies.get(place, earlier)))


def assign(table: Table, name: Any, value: Any) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value
