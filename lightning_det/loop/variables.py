"""The objects that the script's variables hold, under those variables' names, which are the same in every process."""

import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_det.data.streams.own_state import has_state
from lightning_det.hashing.class_caches import per_class
from lightning_det.loop.fabric import is_fabric_loader
from lightning_det.loop.frames import own_variables
from lightning_det.loop.stored import holds_loops_state
from lightning_det.loop.tracking import TrackedVariables
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.members import attributes_of, builtin_base
from lightning_det.objects.nodes import form_of
from lightning_det.objects.owners import is_from, is_users_class
from lightning_det.objects.rngs import Rngs
from lightning_det.objects.search import RngSearch, is_private_rng, walk

_REFERENCES_OF_A_DISCARDED_VALUE = 2  # ours and the counting call's


class _Held:
    """Refers to a value without keeping the script from freeing it."""

    def __init__(self, value: Any) -> None:
        self._weak = weakref.ref(value) if type(value).__weakrefoffset__ else None
        self._strong = None if self._weak else value

    def __call__(self) -> Any:
        return self._weak() if self._weak else self._strong

    def let_go_if_discarded(self) -> None:
        """A list or a dict has no weak references, so its count of references must tell."""
        if sys.getrefcount(self._strong) <= _REFERENCES_OF_A_DISCARDED_VALUE:
            self._strong = None


class Variables:
    """Of the functions that have begun the loop's epochs or steps, as they were at that call."""

    def __init__(self, skipped: Iterable[Any], tracked: Sequence[str]) -> None:
        self.tracked = TrackedVariables(tracked)
        self._skipped = list(skipped)
        self._calls = 0
        self._objects: dict[str, _Held] = {}
        self._data: dict[str, _Held] = {}
        self._kept: list[Any] = []
        self._search = RngSearch()

    @property
    def names(self) -> Iterable[str]:
        """Of the data."""
        return self._data.keys()

    def read(self, frame: FrameType) -> None:
        """What a later call finds under a known name gets a prime, as `loader'` has."""
        primes = "'" * self._calls
        self._calls += 1
        self._kept = []
        self.tracked.follow(frame)
        variables = variables_of(frame)
        known = set(map(id, (*self._skipped, *self.objects().values())))
        for name, value in sorted(variables.items()):
            if id(value) not in known and _may_hold_state(value):
                known.add(id(value))
                self._objects[name + primes if name in self._objects else name] = _Held(value)
        for name, value in _reachable_data(SimpleNamespace(**variables), self._skipped):
            if not self.name_of(value):
                self._data[name + primes] = _Held(value)

    def keep_alive(self) -> None:
        """The function may return before the loop's context ends and takes its last state."""
        self._kept = [value for value in self.objects().values() if not _is_data(value)]

    def forget_discarded(self) -> None:
        for held in (*self._objects.values(), *self._data.values()):
            held.let_go_if_discarded()

    def close(self) -> None:
        self.tracked.close()
        self._kept = []
        self._objects = {}
        self._data = {}

    def objects(self) -> dict[str, Any]:
        return _living(self._objects)

    def data(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in _living(self._data).items()
            if not is_opaque_iterator(value) or _is_data(value)
        }

    def metrics(self) -> dict[str, Any]:
        return {
            name: item
            for name, item in self.objects().items()
            if is_from(("torchmetrics",), "Metric", item) or isinstance(item, nn.ModuleDict)
        }

    def rngs_of_data(self) -> Rngs:
        return self._search.rngs(self.data())

    def name_of(self, value: Any) -> str | None:
        """Of a loader, a dataset, a sampler or an iterator."""
        return next((name for name, held in self._data.items() if held() is value), None)


def _living(table: dict[str, _Held]) -> dict[str, Any]:
    return {name: value for name, held in table.items() if (value := held()) is not None}


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A function's own, and the data among its globals. At a module's top level, all of its globals."""
    variables = {name: value for name, value in frame.f_globals.copy().items() if _is_data(value)}
    variables |= own_variables(frame)
    return {name: value for name, value in variables.items() if not name.startswith("_") and name.isidentifier()}


def _may_hold_state(value: Any) -> bool:
    """A loaded checkpoint is no state of the run, and neither is what a script cannot change in place."""
    if form_of(value) == "leaf":
        return is_private_rng(value) or type(value) is set or is_opaque_iterator(value)
    return form_of(value) != "scalar" and not holds_loops_state(value)


def _reachable_data(variables: SimpleNamespace, skipped: list[Any]) -> Iterator[tuple[str, Any]]:
    """Data and iterators. The walk passes over a DataLoader's iterators, so they are taken from their holders."""
    for name, value, _ in walk({"": variables}, skipped):
        if _is_data(value) or is_opaque_iterator(value):
            yield name, value
        elif issubclass(type(value), SimpleNamespace) or is_users_class(type(value)):
            held = [(key, item) for key, item in list(attributes_of(value).items()) if is_opaque_iterator(item)]
            yield from ((f"{name}.{key}".lstrip("."), item) for key, item in held)


def _is_data(value: Any) -> bool:
    return _is_data_class(type(value)) or is_fabric_loader(value) or is_private_rng(value)


@per_class
def _is_data_class(kind: type) -> bool:
    if not {DataLoader, Dataset, Sampler}.isdisjoint(kind.__mro__):
        return True
    is_iterable = hasattr(kind, "__iter__") and not (builtin_base(kind) or issubclass(kind, nn.Module))
    return is_iterable and (is_users_class(kind) or has_state(kind))
