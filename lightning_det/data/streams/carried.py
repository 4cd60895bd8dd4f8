"""What a stream carries from one pass to the next in one process: attributes that it changes, and its generators."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from io import IOBase
from typing import Any

import torch

from lightning_det.objects.assignments import assigned_in, methods_of
from lightning_det.objects.baseline import ABSENT, SCALARS, Baseline, Place, holders_in, tables_of, values_in
from lightning_det.objects.changes import Changes
from lightning_det.objects.generators import Generators, set_state
from lightning_det.objects.in_place import is_cell
from lightning_det.objects.plain import pack, unpack
from lightning_det.objects.search import find_generators

_HOST = torch.device("cpu")
_MOST_ITERATORS = 256


class Carried:
    def __init__(
        self,
        roots: Mapping[str, Any],
        skipped: Iterable[Any] = (),
        device: torch.device = _HOST,
        earlier: Baseline | None = None,
    ) -> None:
        self._roots, self._device = roots, device
        self._tables = tables_of(holders := holders_in(roots, skipped))
        # A script may load the stream's state itself before a resume does, and that must leave no trace.
        self._loadable = [
            (name, attribute)
            for name, holder in holders.items()
            for code in methods_of(holder, ["load_state_dict"])
            for attribute in assigned_in(code)
        ]
        self.as_built = Baseline(self._tables).note_as_built(earlier)
        self._changes = Changes(self.as_built, device)

    def generators(self) -> Generators:
        return find_generators(self._roots)

    def baseline(self, *, undoable: bool = False) -> Baseline:
        return Baseline(self._tables, undoable=undoable)

    def iterators(self) -> dict[Any, Any]:
        """Those that it holds, and whose position no attribute shows."""
        held: dict[Any, Any] = values_in(self._tables)
        lists = {
            place: value
            for place, value in held.items()
            if type(value) in (list, tuple) and len(value) <= _MOST_ITERATORS
        }
        held |= {(*place, number): item for place, value in lists.items() for number, item in enumerate(value)}
        return {place: value for place, value in held.items() if is_opaque_iterator(value)}

    def state_dict(self) -> dict[str, Any]:
        """`partial` has what is left of objects that also hold something which cannot be stored."""
        built = self._changes.built
        # Shared memory is the main process's way to reach the workers, and only a hook changes it.
        changed = {place: value for place in built.changed() if not _is_shared(value := built.now(place))}
        packed = self._changes.pack(changed, frugal=changed)
        loadable = {place: built.now(place) for place in self._loadable}
        settings = {place: value for place, value in loadable.items() if value is ABSENT or type(value) in SCALARS}
        whole = packed.of_whole_objects()
        partial = {place: value for place, value in packed.values.items() if place not in whole}
        # What it has opened or built for itself, it will again. Not so a position, or a change to what it was given.
        is_lost = any(
            is_opaque_iterator(changed[place]) or changed[place] is built.earlier(place) for place in packed.failures
        )
        return {
            "attributes": self._changes.pack(settings).values | whole,
            "partial": partial,
            "is_whole": not is_lost and all(type(value) is bool for value in partial.values()),
            "generators": packed_states(self.generators()),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, partial: bool = False) -> None:
        self.set_attributes(state["attributes"] | (state["partial"] if partial else {}))
        set_packed_states(self.generators(), state["generators"])

    def set_attributes(self, packed: Mapping[Place, Any]) -> None:
        self._changes.restore(packed, self._tables)

    def earlier_values(self, baseline: Baseline) -> dict[Place, Any]:
        """Of the attributes that have been assigned since."""
        assigned = [place for place in baseline.changed() if baseline.earlier(place) is not baseline.now(place)]
        return self._changes.pack({place: baseline.earlier(place) for place in assigned}, frugal=assigned).values


def is_opaque_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), IOBase)


def _is_shared(value: Any) -> bool:
    return is_cell(value) or (type(value) is torch.Tensor and value.is_cpu and value.is_shared())


def packed_states(generators: Generators) -> dict[str, Any]:
    return {name: pack(generator) for name, generator in generators.items()}


def set_packed_states(generators: Generators, states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        with suppress(
            RuntimeError, TypeError, ValueError, LookupError
        ):  # it is another kind now, as a digest will show
            set_state(generators[name], unpack(states[name][2], _HOST))


class Loaded:
    """The marks that `load_state_dict` leaves on a stream. Some would make each later pass resume too."""

    def __init__(self, carried: Carried, source: Any, state: Any) -> None:
        self._before = carried.baseline()
        source.load_state_dict(unpack(state, _HOST))
        self._after = carried.baseline()
        self._marks = self._before.changed()

    def wipe(self, changed_by_writer: Iterable[Place] | None = None) -> None:
        """Once the pass is over. What it has not changed again was a request to resume, if the writer had none."""
        before, untouched = self._before, set(self._marks) - set(self._after.changed())
        flags = {
            place
            for place in untouched
            if (earlier := before.earlier(place)) is ABSENT or type(earlier) in (bool, type(None))
        }
        before.undo(flags | (set() if changed_by_writer is None else untouched - set(changed_by_writer)))
