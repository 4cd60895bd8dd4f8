"""Attributes that the user's code assigns between passes over the data. A resume runs only the last of it again."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_det.objects.baseline import ITEMS, SCALARS, Baseline, Place, holders_in, owner_of, tables_of
from lightning_det.objects.changes import LARGEST_BYTES, Changes, Packed

_MOST_IN_A_DICT, _LARGEST_NEW_BYTES = 64, 2**20


class Settings:
    def __init__(self, device: torch.device, *, without_data: bool = False) -> None:
        """`without_data` is for code that may load a shard or fill a cache. Their owner then stays as it was built."""
        self._device = device
        self._most_in_a_dict = _MOST_IN_A_DICT if without_data else float("inf")
        self._largest_new = _LARGEST_NEW_BYTES if without_data else LARGEST_BYTES
        self._changes = Changes(Baseline({}), device)
        self._watched: Baseline | None = None
        self._assigned: dict[Place, None] = {}

    @property
    def as_built(self) -> Baseline:
        return self._changes.built

    def count_from(self, as_built: Baseline) -> None:
        """Before `follow`, for objects that have changed since then."""
        self._changes = Changes(as_built, self._device)

    def follow(self, roots: Mapping[str, Any], skipped: Iterable[Any] = ()) -> None:
        """What is known of the objects that the earlier roots had too is kept."""
        earlier, tables = self.as_built, tables_of(holders_in(roots, skipped))
        self._changes = Changes(Baseline(tables).note_as_built(earlier), self._device)
        self._assigned = {
            place: None for place in self._assigned if tables.get(place[0]) is earlier.tables.get(place[0])
        }

    def watch(self) -> None:
        self._watched = self._watched or Baseline(self._changes.built.tables)

    def stop_watching(self) -> list[Place]:
        """Returns what has changed meanwhile."""
        changed, self._watched = self._note_changes(), None
        return changed

    def _note_changes(self) -> list[Place]:
        changed = self._watched.changed() if self._watched else []
        self._assigned |= dict.fromkeys(changed)
        return changed

    def ids_of_tables(self, places: Iterable[Place]) -> set[int]:
        return {id(self._changes.built.tables[holder]) for holder, _ in places}

    def saves(self, holder: str, name: str) -> bool:
        return (holder, name) in self._assigned

    def state_dict(self) -> dict[Place, Any]:
        return self.packed().of_whole_objects()

    def packed(self) -> Packed:
        self._note_changes()
        values = {place: self._changes.built.now(place) for place in self._assigned}
        counts = Counter(holder for (holder, _), value in values.items() if type(value) not in SCALARS)
        caching = {owner_of(name) for name in counts if name.endswith(ITEMS) and counts[name] > self._most_in_a_dict}
        values = {place: value for place, value in values.items() if owner_of(place[0]) not in caching}
        return self._changes.pack(values, values, self._largest_new)

    def load_state_dict(self, state: dict[Place, Any]) -> None:
        self._assigned |= dict.fromkeys(state)
        self._changes.restore(state, self._changes.built.tables)
