"""Attributes that the hooks at an epoch's start and end set. A resume does not run those hooks again."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lightning_det.resume.discovery import attributes_of, walk
from lightning_det.resume.plain import NotPlainError, pack, unpack

_LARGEST_BYTES = 64 * 2**20
_SAVED_ELSEWHERE = (Metric, Optimizer, LRScheduler)
_NOT_THE_USERS = ("_current_fx_name", "_metric_attributes", "training", "should_stop", "_iterator")
_TRAINER = "trainer"
_ABSENT = object()

Place = tuple[str, str]


class Attributes:
    def __init__(self, trainer: Any, loaders: Callable[[], list[Any]], warn: Callable[[str], None]) -> None:
        self._trainer, self._loaders, self._warn = trainer, loaders, warn
        self._set_by_hooks = dict.fromkeys(("", name) for name in _emptied_at_epoch_end(trainer.lightning_module))
        self._before: list[tuple[str, Any, dict[str, Any]]] = []

    def _holders(self) -> dict[str, Any]:
        roots = {"": self._trainer.lightning_module, "datamodule": self._trainer.datamodule, "loaders": self._loaders()}
        found = {name: value for name, value, _ in walk(roots) if not issubclass(type(value), _SAVED_ELSEWHERE)}
        return {name: value for name, value in found.items() if attributes_of(value)} | {_TRAINER: self._trainer}

    @contextmanager
    def watching(self, on_data_changed: Callable[[], None]) -> Iterator[None]:
        self._before = [(name, holder, dict(attributes_of(holder))) for name, holder in self._holders().items()]
        yield
        changed = set(map(id, self._note_changes()))
        self._before = []
        if changed and any(id(value) in changed for _, value, _ in walk({"loaders": self._loaders()})):
            on_data_changed()

    def _note_changes(self) -> list[Any]:
        changed = []
        for holder_name, holder, before in self._before:
            for name, value in attributes_of(holder).items():
                if value is not before.get(name, _ABSENT) and not _is_hosts(holder_name, name, value):
                    self._set_by_hooks[holder_name, name] = None
                    changed.append(holder)
        return changed

    def capture(self) -> dict[Place, Any]:
        self._note_changes()
        holders = self._holders() if self._set_by_hooks else {}
        saved = {}
        for holder_name, name in self._set_by_hooks:
            if (value := attributes_of(holders.get(holder_name)).get(name, _ABSENT)) is _ABSENT:
                continue
            try:
                saved[holder_name, name] = pack(value, _LARGEST_BYTES)
            except NotPlainError as error:
                self._warn(
                    f"an epoch hook set {holder_name or 'self'}.{name}, which cannot go into a checkpoint as {error}. "
                    "If training depends on it, set it in on_train_start too, or a resume will not be exact."
                )
        return saved

    def restore(self, saved: dict[Place, Any]) -> None:
        holders = self._holders() if saved else {}
        for (holder_name, name), packed in saved.items():
            self._set_by_hooks[holder_name, name] = None
            if holder_name in holders:
                attributes_of(holders[holder_name])[name] = unpack(packed, self._trainer.strategy.root_device)


def _is_hosts(holder_name: str, name: str, value: Any) -> bool:
    """Lightning's own bookkeeping, and the hooks that are muted while a resume passes over them."""
    return (
        name in _NOT_THE_USERS
        or (value is None and name.startswith("on_"))
        or (holder_name, name[:1]) == (_TRAINER, "_")
    )


def _emptied_at_epoch_end(module: Any) -> Iterator[str]:
    """Lightning's manual collects step outputs in a list that `on_train_epoch_end` reads and then clears.

    A resume needs the list in the very first epoch, before that hook has been seen to run.
    """
    hook = inspect.unwrap(type(module).on_train_epoch_end)
    for first, second in pairwise(dis.get_instructions(hook) if inspect.isfunction(hook) else ()):
        cleared = first.opname == "LOAD_ATTR" and second.argval == "clear"
        name = first.argval if cleared or first.opname == "STORE_ATTR" else None
        if isinstance(attributes_of(module).get(name), list | dict):  # type: ignore[arg-type]
            yield name  # type: ignore[misc]
