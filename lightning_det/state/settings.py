"""Attributes that a script assigns between its passes over the data. A resume runs only the last of that code again."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_det.objects.baseline import Baseline, Place, holders_in, tables_of
from lightning_det.objects.changes import Changes


class Settings:
    def __init__(self, device: torch.device, skipped: Iterable[Any] = ()) -> None:
        self._device, self._skipped = device, list(skipped)
        self._changes = Changes(Baseline({}), device)
        self._watched: Baseline | None = None
        self._assigned: dict[Place, None] = {}

    def follow(self, roots: Mapping[str, Any]) -> None:
        """What is known of the objects that the earlier roots had too is kept."""
        earlier, tables = self._changes.built, tables_of(holders_in(roots, self._skipped))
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
        self._note_changes()
        values = {place: self._changes.built.now(place) for place in self._assigned}
        return self._changes.pack(values, frugal=values).of_whole_objects()

    def load_state_dict(self, state: dict[Place, Any]) -> None:
        self._assigned |= dict.fromkeys(state)
        self._changes.restore(state, self._changes.built.tables)
