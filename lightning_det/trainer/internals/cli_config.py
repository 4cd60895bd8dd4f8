"""LightningCLI raises if its config.yaml exists, as it does at a job's next start unless the log folder is new."""

import os
from typing import TYPE_CHECKING

from lightning_det.autoresume.saver import Saver
from lightning_det.trainer.listeners import callbacks_of, is_config_saver
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def allow_config_of_earlier_start(trainer: "Trainer", saver: Saver) -> None:
    """Called before that callback's `setup`. A fit with saves keeps its file, since this start may yet be refused."""
    for callback in filter(is_config_saver, callbacks_of(trainer)):
        if callback.already_saved or callback.overwrite or not callback.save_to_log_dir:
            continue
        path = os.path.join(trainer.log_dir or "", callback.config_filename)
        exists = in_namespace_of(trainer, "cli.get_filesystem")(path).isfile(path)
        callback.already_saved = trainer.strategy.broadcast(exists and saver.has_saves)
        callback.overwrite = trainer.strategy.broadcast(saver.path.is_dir())
