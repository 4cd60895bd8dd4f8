"""What the script does to a loader before a pass. A resume runs that code again before it is given the loader."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_det.loop.wrapped_loaders import lasting_parts_of
from lightning_det.objects.baseline import Baseline, holders_in, tables_of
from lightning_det.objects.generators import digest, preserved
from lightning_det.objects.living import living
from lightning_det.objects.members import is_users_class, per_class
from lightning_det.objects.search import find_generators

# Beyond the first few loaders, the time is bounded by the number of attributes. A plain DataLoader has about 30.
_ALWAYS_WATCHED, _MOST_ATTRIBUTES = 32, 100_000
_LEAST_COUNTED = 16  # watching has a fixed cost too
_CONTAINERS = (dict, list, tuple, set, frozenset, torch.Tensor)

Changed = dict[str, list[Any]]
NOTHING: Changed = {"places": [], "generators": []}


class Prelude:
    """Watches one loader from an epoch's start on."""

    def __init__(self, loader: Any, model: Any) -> None:
        self.loader, self._roots = loader, {"loader": loader}
        self._baseline = Baseline(tables_of(holders_in(self._roots, [model])))
        self.generators = find_generators(self._roots)
        self._digests = {name: digest(item) for name, item in self.generators.items()}

    @property
    def attributes(self) -> int:
        return sum(1 for _ in self._baseline.items())

    def changed(self) -> Changed:
        generators = find_generators(self._roots).items()
        reseeded = [name for name, item in generators if digest(item) != self._digests.get(name)]
        return {"places": self._baseline.changed(), "generators": reseeded}


@contextmanager
def keeping(loader: Any, model: Any, *changes: Changed) -> Iterator[list[Any]]:
    """What the script has just set outlasts the restoring of the loader. Yields the generators among that."""
    roots = {"loader": loader}
    places = {place for changed in changes for place in changed["places"]}
    names = {name for changed in changes for name in changed["generators"]}
    before = Baseline(tables_of(holders_in(roots, [model])) if places else {}, undoable=True)
    reseeded = [item for name, item in find_generators(roots).items() if name in names]
    with preserved(reseeded):
        yield reseeded
    before.undo(place for place in places if place[0] in before.tables)


class EarlierLoaders:
    """All that could be a loader as a resumed epoch begins. One that is built later inherits no position."""

    def __init__(self, model: Any) -> None:
        iterables = living(lambda kind: hasattr(kind, "__iter__") and not issubclass(kind, _CONTAINERS))
        self._known = {id(item): _reference_to(item) for item in iterables}
        loaders = [item for item in iterables if _may_be_loader(type(item))]
        counts = Counter(map(type, loaders))  # many of one class are rather samples than loaders
        loaders.sort(key=lambda item: (DataLoader not in type(item).__mro__, counts[type(item)]))
        self.preludes: dict[int, Prelude] = {}
        left = _MOST_ATTRIBUTES
        for item in loaders:
            if left <= 0 and len(self.preludes) >= _ALWAYS_WATCHED:
                break
            self.preludes[id(item)] = prelude = Prelude(item, model)
            left -= max(prelude.attributes, _LEAST_COUNTED)

    def _was_there(self, value: Any) -> bool:
        return id(value) in self._known and self._known[id(value)]() is value

    def has_missed(self, loader: Any) -> bool:
        return _may_be_loader(type(loader)) and self._was_there(loader) and id(loader) not in self.preludes

    def has_part_of(self, loader: Any) -> bool:
        return any(map(self._was_there, lasting_parts_of(loader)))


def _reference_to(value: Any) -> Callable[[], Any]:
    """An id alone would pass to the next object that is made once this one is freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


@per_class
def _may_be_loader(kind: type) -> bool:
    return DataLoader in kind.__mro__ or IterableDataset in kind.__mro__ or is_users_class(kind)
