"""How a Trainer's fit saves itself in a job's folder, and goes on from there."""

import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from lightning_det.autoresume.configuration import (
    Described,
    numbers_in,
    of_attributes,
    of_data,
    of_model,
    of_optimizers,
)
from lightning_det.autoresume.saver import Saver
from lightning_det.autoresume.settings import Settings
from lightning_det.core.run import Run
from lightning_det.objects.shadowing import overriding
from lightning_det.trainer.internals.cli_config import allow_config_of_earlier_start
from lightning_det.trainer.internals.csv_rows import csv_texts, restore_csv_texts
from lightning_det.trainer.internals.exceptions import saves_have_succeeded
from lightning_det.trainer.internals.interception import is_tuning
from lightning_det.trainer.internals.own_checkpoints import OwnCheckpoints
from lightning_det.trainer.internals.patches import Patches
from lightning_det.trainer.internals.position import FitPosition
from lightning_det.trainer.listeners import datamodule_of, named_callbacks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_LIMITS = ("max_epochs", "max_steps", "min_epochs", "min_steps", "limit_train_batches")
_SETTINGS = (*_LIMITS, "accumulate_grad_batches", "gradient_clip_val", "precision")


def is_resumable(trainer: "Trainer", settings: Settings) -> bool:
    """Not so a trial that is undone, a fit inside another, or a process's own copy of a fit that has one rank."""
    is_trial = is_tuning(trainer) or vars(trainer)["fast_dev_run"]
    is_copy = trainer.world_size == 1 and os.environ.get("LOCAL_RANK", "0") != "0"
    return not (is_trial or is_copy or settings.folder.is_in_fit)


class Autoresume:
    def __init__(
        self, trainer: "Trainer", run: Run, position: FitPosition, patches: Patches, settings: Settings
    ) -> None:
        self.saver = Saver(settings, run.ranks, run.messages)
        self._trainer = trainer
        self._run = run
        self._position = position
        self._patches = patches
        self._own_checkpoints: OwnCheckpoints | None = None
        self._has_chosen = False
        allow_config_of_earlier_start(trainer, self.saver)

    # The start.

    def choose_checkpoint(self) -> str | None:
        """The save that takes the place of the script's `ckpt_path`. Later loads, as by a finder, are left alone."""
        if self._has_chosen:
            return None
        self._has_chosen = True
        self._open()
        return os.fspath(self.saver.resumed.path) if self.saver.resumed else None

    def _open(self) -> None:
        """Most strategies load before the model is ready, and sharded ones afterwards."""
        if self._own_checkpoints:
            return
        save = self.saver.open(_described(self._trainer))
        self._own_checkpoints = OwnCheckpoints(self._trainer, self.saver, self._patches)
        self._position.goes_on_at_limit = save is not None and not save.is_final
        if save and save.is_final:
            self._run.reporting.expect_no_steps()

    def model_is_ready(self) -> None:
        """The optimizers are not yet loaded. A finder, which a resume passes over, may have changed their rate."""
        trainer = self._trainer
        saver = self.saver
        self._open()
        has_finder = named_callbacks(trainer, "LearningRateFinder")
        saver.expect("optimizers", of_optimizers([] if has_finder else trainer.optimizers))
        if saver.replaces_other_fit and self._own_checkpoints:
            self._own_checkpoints.claims.forget()
        saver.begin()
        if saver.has_stopped_for_good:
            trainer.should_stop = True
        if saver.resumed:
            restore_csv_texts(trainer, saver.resumed.notes["csv"])

    # Saves.

    def before_batch(self) -> None:
        step = self._trainer.global_step
        self.saver.schedule.start(step, self._run.stops)
        if self.saver.schedule.is_due(step):
            self.save()

    def save(self) -> None:
        self.saver.save(self._write, self._trainer.global_step, self._notes())

    def stop(self, ending: BaseException) -> None:
        """Lightning exits with 0 after SIGTERM, which a scheduler takes for a finished job.

        The further ranks of a node keep that status, since Lightning kills all ranks once one of those has failed.
        """
        self.save()
        if isinstance(ending, SystemExit) and self._trainer.local_rank == 0:
            ending.code = 128 + signal.SIGTERM

    def finish(self) -> None:
        trainer = self._trainer
        self.saver.finish(self._write, trainer.global_step, self._notes(), is_early=bool(trainer.should_stop))

    def _notes(self) -> dict[str, Any]:
        assert self._own_checkpoints
        return self._own_checkpoints.notes() | {"csv": csv_texts(self._trainer)}

    def _write(self, draft: Path) -> Path:
        path = draft / "checkpoint.ckpt"
        with overriding(self._trainer.strategy, save_checkpoint=self._write_files):
            self._trainer.save_checkpoint(path, weights_only=False)
        return path

    def _write_files(self, stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
        with self.saver.writing():
            stock(*arguments, **options)
            if not saves_have_succeeded(self._trainer):
                raise OSError("a save in the background has failed")


def _described(trainer: "Trainer") -> Described:
    module = trainer.lightning_module
    described = of_model(module) | {f"Trainer({name})": getattr(trainer, name) for name in _SETTINGS}
    for prefix, owner in (("hparams.", module), ("datamodule.hparams.", datamodule_of(trainer))):
        hyperparameters = getattr(owner, "hparams", None)
        if isinstance(hyperparameters, Mapping):
            described |= numbers_in(hyperparameters, prefix)
    if (datamodule := datamodule_of(trainer)) is not None:
        described |= of_attributes(datamodule, "datamodule.")
    loader = trainer.fit_loop._data_source.instance
    if isinstance(loader, DataLoader):
        described |= {"the batch size": loader.batch_size} | of_data(loader.dataset, loader.sampler)
    return described
