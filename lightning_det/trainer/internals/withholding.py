"""Lets every hook run as ever, and keeps it from writing to loggers and from writing or deleting checkpoints."""

import inspect
import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning_det.trainer.internals.patches import Mixin, Patches, do_nothing, shadowed
from lightning_det.trainer.listeners import named_callbacks
from lightning_det.trainer.nothing import Nothing

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# Python's audit events, each with the number of its arguments that are paths.
_REMOVALS = {"os.remove": 1, "os.rename": 2, "shutil.rmtree": 1, "shutil.move": 2}
_SCHEDULE = ("_last_time_checked", "_defer_save_until_validation")
_protected: dict[int, Collection[str]] = {}  # by thread


class _SilentLogger(Mixin):
    """It stays in `trainer.loggers`, since code that finds no logger takes another path, with other draws."""

    def __getattribute__(self, name: str) -> Any:
        is_action = not name.startswith("_") and inspect.isfunction(getattr(type(self), name, None))
        return Nothing() if is_action or name == "experiment" else super().__getattribute__(name)


class _IdleModelCheckpoint(Mixin):
    _save_topk_checkpoint = _save_last_checkpoint = _save_checkpoint = _remove_checkpoint = do_nothing


@contextmanager
def outputs_withheld(trainer: "Trainer", saved_paths: Collection[str]) -> Iterator[None]:
    with ExitStack() as undoing:
        undoing.callback((patches := Patches()).remove)
        for number, logger in enumerate(trainer.loggers):
            patches.apply(f"logger {number}", logger, _SilentLogger, None)
        for name, saver in named_callbacks(trainer, "ModelCheckpoint").items():
            patches.apply(name, saver, _IdleModelCheckpoint, None)
            undoing.callback(vars(saver).update, {key: vars(saver)[key] for key in _SCHEDULE if key in vars(saver)})
        undoing.enter_context(shadowed(trainer, save_checkpoint=do_nothing))
        undoing.enter_context(shadowed(trainer.strategy, save_checkpoint=do_nothing, remove_checkpoint=do_nothing))
        _audit_removals()
        _protected[threading.get_ident()] = saved_paths
        undoing.callback(_protected.pop, threading.get_ident())
        yield


@cache
def _audit_removals() -> None:
    sys.addaudithook(_refuse_removal)


def _refuse_removal(event: str, arguments: tuple[Any, ...]) -> None:
    """A hook that keeps only its latest checkpoint would delete the one that exists, for one that was not written."""
    if event not in _REMOVALS or (saved := _protected.get(threading.get_ident())) is None:
        return
    for path in (os.path.abspath(os.fsdecode(given)) for given in arguments[: _REMOVALS[event]]):
        if path.endswith(".ckpt") or any(f"{other}{os.sep}".startswith(f"{path}{os.sep}") for other in saved):
            raise RuntimeError(f"a hook was about to delete or move {path}")
