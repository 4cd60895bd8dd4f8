"""Attributes that the hooks at an epoch's start and end set. A resume does not run those hooks again."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Queue
from threading import Thread
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.plain import NotPlainError, pack, unpack
from lightning_det.objects.search import attributes_of, walk
from lightning_det.state.hook_code import emptied_at_epoch_end

_LARGEST_BYTES = 64 * 2**20
# A longer dict is taken for data.
_LONGEST_WATCHED = 1024
_SAVED_ELSEWHERE = (Metric, Optimizer, LRScheduler)
_NOT_THE_USERS = ("_current_fx_name", "_metric_attributes", "training", "should_stop", "_iterator")
_TENSOR_TABLES = ("_parameters", "_buffers")
_SUBMODULES = "._modules[]"
_TRAINER = "trainer"
_ABSENT = object()

Place = tuple[str, str]


class Attributes:
    """A holder is an object, or a dict among its attributes, such as `hparams`, whose string keys count alike."""

    def __init__(
        self,
        listeners: Callable[[], dict[str, Any]],
        data: Callable[[], dict[str, Any]],
        host: object,
        tensors: Tensors,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        self._listeners, self._data, self._host, self._device, self._warn = listeners, data, host, device, warn
        self._set_by_hooks = dict.fromkeys(
            (holder, name) for holder, listener in self._listeners().items() for name in emptied_at_epoch_end(listener)
        )
        self._before: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []

    def _holders(self) -> dict[str, dict[Any, Any]]:
        roots = self._listeners() | self._data()
        return _tables(roots) | {_TRAINER: vars(self._host)}

    @contextmanager
    def watching(self, on_data_changed: Callable[[], None]) -> Iterator[None]:
        self._before = [(name, table, dict(dict.items(table))) for name, table in self._holders().items()]
        yield
        changed = self._note_changes()
        self._before = []
        if changed and not changed.isdisjoint(map(id, _tables({"loaders": self._data()["loaders"]}).values())):
            on_data_changed()

    def _note_changes(self) -> set[int]:
        changed = set()
        for holder, table, before in self._before:
            for name, value in list(dict.items(table)):
                if value is not before.get(name, _ABSENT) and type(name) is str and not _is_hosts(holder, name, value):
                    self._set_by_hooks[holder, name] = None
                    changed.add(id(table))
        return changed

    def saves(self, holder: str, name: str) -> bool:
        """The model is the holder "", and a submodule has its dotted name."""
        return (holder, name) in self._set_by_hooks

    def state_dict(self) -> dict[Place, Any]:
        self._note_changes()
        holders = self._holders() if self._set_by_hooks else {}
        saved, incomplete = {}, set()
        for holder, name in self._set_by_hooks:
            if (value := dict.get(holders.get(holder, {}), name, _ABSENT)) is _ABSENT:
                continue
            try:
                saved[holder, name] = pack(value, _LARGEST_BYTES)
            except NotPlainError as error:
                incomplete.add(holder.removesuffix(_SUBMODULES))
                self._warn(
                    f"an epoch hook set {_spoken(holder, name)}, which cannot go into a checkpoint as {error}. "
                    "If training depends on it, set it in on_train_start too, or a resume will not be exact."
                )
        # A flag beside an unsaved object may say that the object has been built.
        return {place: value for place, value in saved.items() if not (value is True and place[0] in incomplete)}

    def load_state_dict(self, saved: dict[Place, Any]) -> None:
        holders = self._holders() if saved else {}
        for (holder, name), packed in saved.items():
            self._set_by_hooks[holder, name] = None
            if holder in holders:
                holders[holder][name] = unpack(packed, self._device)


def _tables(roots: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    """A dict's name is that of its attribute and `[]`."""
    tables = {}
    for holder, value, _ in walk(roots):
        if _may_hold_settings(type(value)) and (attributes := attributes_of(value)):
            tables[holder] = attributes
            for name, item in list(attributes.items()):
                if issubclass(type(item), dict) and name not in _TENSOR_TABLES and len(item) <= _LONGEST_WATCHED:
                    tables[f"{holder}.{name}[]"] = item
    return tables


def _may_hold_settings(kind: type) -> bool:
    """A queue's counter or a thread's flag belongs to its process. Given to another, it could make that one hang."""
    is_plumbing = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names or issubclass(kind, (Queue, Thread))
    return issubclass(kind, (Namespace, SimpleNamespace)) or not (is_plumbing or issubclass(kind, _SAVED_ELSEWHERE))


def _spoken(holder: str, name: str) -> str:
    holder = holder.removesuffix(_SUBMODULES)
    holder = f"self{holder}" if holder[:1] in ("", ".") else holder
    return f"{holder[:-2]}[{name!r}]" if holder.endswith("[]") else f"{holder}.{name}"


def _is_hosts(holder: str, name: str, value: Any) -> bool:
    """Lightning's own bookkeeping, and the hooks that are muted while a resume passes over them."""
    return name in _NOT_THE_USERS or (value is None and name.startswith("on_")) or (holder, name[:1]) == (_TRAINER, "_")
