"""Attributes that the hooks at an epoch's start and end change. A resume does not run those hooks again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import Sampler

from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.baseline import (
    ABSENT,
    ITEMS,
    Baseline,
    Place,
    Table,
    holders_in,
    owner_of,
    spoken,
    tables_of,
)
from lightning_det.objects.changes import Changes
from lightning_det.state.hook_code import reset_by_hooks

_HOST = "trainer"


class Attributes:
    def __init__(
        self,
        listeners: Callable[[], dict[str, Any]],
        data: Callable[[], dict[str, Any]],
        host: object,
        not_the_users: tuple[str, ...],
        tensors: Tensors,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        """`listeners` have the hooks, and `data` has the "loaders". Of `host`, only public attributes count."""
        self._listeners, self._data, self._host = listeners, data, host
        self._not_the_users = not_the_users
        self._tensors, self._device, self._warn = tensors, device, warn
        self._seen_changing: dict[Place, None] = {}
        self._watched: Baseline | None = None
        self._data_tables: set[int] = set()
        self._saving_themselves: set[str] = set()

    def _holders(self) -> dict[str, Any]:
        return holders_in(self._listeners() | self._data())

    def _tables(self) -> dict[str, Table]:
        """Under the names that they had at the start, whatever has been pointed at them since."""
        names = {id(table): name for name, table in self._changes.built.tables.items()}
        tables = tables_of(self._holders()) | {_HOST: vars(self._host)}
        return {names.get(id(table), name): table for name, table in tables.items()}

    @cached_property
    def _changes(self) -> Changes:
        holders, tensors = self._holders(), self._tensors
        built = Baseline(tables_of(holders)).note_as_built()
        lasting = {name: holder for name, holder in holders.items() if not issubclass(type(holder), Iterator)}

        def named() -> dict[str, Any]:
            state = tensors.state()
            weights = {name: item for kind in ("param", "buffer") for name, item in zip(*state[kind], strict=True)}
            return lasting | weights

        return Changes(built, self._device, named)

    @cached_property
    def _reset_by_hooks(self) -> dict[Place, None]:
        return dict.fromkeys(reset_by_hooks(self._listeners(), self._holders()))

    def note_start(self) -> None:
        """The objects are now as every process builds them."""
        _ = self._changes

    @contextmanager
    def watching(self, on_data_changed: Callable[[set[int]], None]) -> Iterator[None]:
        self._watched = watched = Baseline(self._tables())
        loaders = holders_in({"loaders": self._data()["loaders"]}, [self._listeners()[""]])
        self._data_tables = set(map(id, tables_of(loaders).values()))
        callbacks = self._listeners().items()
        self._saving_themselves = {name for name, item in callbacks if name and "state_dict" in vars(type(item))}
        yield
        changed, self._watched = self._note_changes(), None
        # Lightning tells samplers their epoch. That is no change to the data.
        told = {(id(vars(holder)), "epoch") for holder in loaders.values() if isinstance(holder, Sampler)}
        places = {(id(watched.tables[holder]), name) for holder, name in changed} - told
        if tables := {table for table, _ in places} & self._data_tables:
            on_data_changed(tables)

    def _note_changes(self) -> list[Place]:
        watched = self._watched
        changed = [place for place in watched.changed() if self._is_setting(watched, place)] if watched else []
        self._seen_changing |= dict.fromkeys(changed)
        return changed

    def _is_setting(self, watched: Baseline, place: Place) -> bool:
        (holder, name), value = place, watched.now(place)
        is_muted_hook = str(name).startswith("on_") and None in (value, watched.earlier(place))
        if name in self._not_the_users or is_muted_hook or (holder == _HOST and name.startswith("_")):
            return False
        if value is not watched.earlier(place) or id(watched.tables[holder]) in self._data_tables:
            return True
        # A list that only grows is a log.
        return not (holder == _HOST or owner_of(holder) in self._saving_themselves or watched.only_grew(place))

    def saves(self, holder: str, name: str) -> bool:
        """The model is the holder "", and a submodule has its dotted name."""
        parent, _, child = holder.rpartition(".")
        was_assigned = (f"{parent}._modules{ITEMS}", child) in self._seen_changing  # and is saved or named whole
        return was_assigned or (holder, name) in self._seen_changing or (holder, name) in self._reset_by_hooks

    def state_dict(self) -> dict[Place, Any]:
        self._note_changes()
        seen, reset = self._seen_changing, self._reset_by_hooks
        tables = self._tables() if seen or reset else {}
        values = {place: dict.get(tables[place[0]], place[1], ABSENT) for place in seen | reset if place[0] in tables}
        built = self._changes.built
        # Of what the code names, only that which steps have changed. A dict's items have no names there.
        values = {
            place: value
            for place, value in values.items()
            if place in seen or (value is not ABSENT and (isinstance(value, dict) or built.differs(place, value)))
        }
        packed = self._changes.pack(
            values, {place for place in seen if place not in reset and values.get(place) is built.earlier(place)}
        )
        is_list = {place: isinstance(values[place], list | dict) and place in reset for place in packed.failures}
        for place, error in packed.failures.items():
            if place in seen or is_list[place]:
                others = "" if is_list[place] else ", and so nothing else that such hooks set on that object is saved"
                self._warn(
                    f"an epoch hook set {spoken(place)}, which cannot go into a checkpoint as {error}{others}. "
                    "If training depends on it, set it in on_train_start too, or a resume will not be exact."
                )
        # Step outputs, and the host's settings, are no part of a whole.
        return packed.of_whole_objects(
            place for place in packed.failures if place in seen and not is_list[place] and place[0] != _HOST
        )

    def load_state_dict(self, state: dict[Place, Any]) -> None:
        self.note_start()
        self._seen_changing |= dict.fromkeys(state)
        for place in self._changes.restore(state, self._tables() if state else {}):
            self._warn(
                f"{spoken(place)} is not restored, since an epoch hook had pointed it at an object that this run "
                "lacks. Create that object in __init__ or setup."
            )
