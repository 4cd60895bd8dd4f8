"""Gives each fit of this process a `Deterministic()` callback, for `lightning-det run`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_det.autoresume import variables
from lightning_det.autoresume.folder import folder_at
from lightning_det.trainer.callback import Deterministic
from lightning_det.trainer.internals.interception import intercept
from lightning_det.trainer.listeners import before_checkpointers, callbacks_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def add_callback_to_each_fit() -> None:
    intercept("build", _build)
    intercept("attach callbacks", _attach_callbacks)


def _build(trainer: "Trainer", original: Callable[..., None], *arguments: Any) -> None:
    """Spawned ranks get the trainer, and with it the folder's count of fits."""
    vars(trainer)["_lightning_det_folder"] = folder_at(os.environ[variables.FOLDER])
    original(*arguments)


def _attach_callbacks(trainer: "Trainer", original: Callable[..., None]) -> None:
    """The module's own callbacks are known only after this step. The list is new, as it may be the script's."""
    original()
    callbacks = list(callbacks_of(trainer))
    if trainer.state.fn == "fit" and not any(isinstance(callback, Deterministic) for callback in callbacks):
        callbacks.insert(before_checkpointers(callbacks), Deterministic())
        vars(trainer)["callbacks"] = callbacks
