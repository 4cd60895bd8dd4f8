"""How one call of `train` saves itself in a job's folder, and goes on from there."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_det.autoresume.configuration import Described, of_data, of_model, of_optimizers
from lightning_det.autoresume.errors import FolderError
from lightning_det.autoresume.saver import Saver
from lightning_det.autoresume.settings import Settings
from lightning_det.core.messages import Messages
from lightning_det.core.run import Run
from lightning_det.objects.shadowing import overriding, shadowed
from lightning_det.transformers.checkpoints import entry_of
from lightning_det.transformers.folders import write_entry
from lightning_det.transformers.host import ranks_of

if TYPE_CHECKING:
    from transformers import Trainer

_SETTINGS = (
    *("num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "bf16", "fp16", "seed", "data_seed"),
)
# Under these arguments, the Trainer writes a whole checkpoint, and neither uploads it nor takes it for its best.
_PLAIN_SAVE = {"save_only_model": False, "save_on_each_node": False, "push_to_hub": False, "save_strategy": "no"}


class Autoresume:
    def __init__(self, trainer: "Trainer", settings: Settings, messages: Messages) -> None:
        _refuse_uploaded_folder(trainer, settings.folder.path)
        self.settings = settings
        self.saver = Saver(settings, ranks_of(trainer), messages)
        self._trainer = trainer
        self._save_checkpoint = trainer._save_checkpoint  # without the overrides of a `Training`
        self._began_at = time.time()
        self._run: Run

    def choose_checkpoint(self) -> str | None:
        """The save that takes the place of the script's `resume_from_checkpoint`."""
        save = self.saver.open(_described(self._trainer))
        self.saver.begin()
        return os.fspath(save.path) if save else None

    def on_train_begin(self, run: Run) -> None:
        self._run = run
        if self.saver.resumed and self.saver.resumed.is_final:
            run.reporting.expect_no_steps()
        self._began_at = time.time() - self._seconds_of_earlier_starts
        self.saver.schedule.start(self._trainer.state.global_step, run.stops)

    # The Trainer's result covers one call of `train`. Here that call goes on over several starts.

    @property
    def _seconds_of_earlier_starts(self) -> float:
        return self.saver.resumed.notes["seconds"] if self.saver.resumed else 0

    def restore_totals(self) -> None:
        if save := self.saver.resumed:
            self._trainer._total_loss_scalar = save.notes["loss"]
            self._trainer._initial_global_step = save.notes["first_step"]

    def finalize(self, stock: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        """The last save comes before the Trainer loads its best model, which a later start then does as well."""
        state = self._trainer.state
        self.saver.finish(self._write, state.global_step, self._notes(), is_early=state.global_step < state.max_steps)
        return stock(trial, samples, start_time - self._seconds_of_earlier_starts)

    def _notes(self) -> dict[str, Any]:
        return {
            "seconds": time.time() - self._began_at,
            "loss": float(self._trainer._total_loss_scalar),
            "first_step": getattr(self._trainer, "_initial_global_step", 0),
        }

    # Saves.

    def after_step(self) -> None:
        if self.saver.schedule.is_due(self._trainer.state.global_step):
            self.save()

    def stop(self) -> None:
        self.saver.schedule.note_signal()
        self.save()

    def save(self) -> None:
        self.saver.save(self._write, self._trainer.state.global_step, self._notes())

    def _write(self, draft: Path) -> Path:
        trainer = self._trainer
        path = draft / f"checkpoint-{trainer.state.global_step}"
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # then ranks wait for each other
        with self._run.rngs_preserved():
            entry = entry_of(self._run)
            with (
                nullcontext() if is_sharded else self.saver.writing(),
                overriding(trainer, _get_output_dir=lambda *_, **__: os.fspath(draft)),
                shadowed(trainer.args, **_PLAIN_SAVE),
            ):
                self._save_checkpoint(trainer.model_wrapped, None)
                if trainer.args.should_save:
                    write_entry(os.fspath(path), entry)
        self._run.warn_of_unsaved(entry, None)
        return path


def _described(trainer: "Trainer") -> Described:
    """An optimizer that an earlier `train` has made follows from the arguments, and its rate has changed since."""
    given = [trainer.optimizer] if trainer.optimizer and not trainer.state.global_step else []
    settings = {name: str(getattr(trainer.args, name, None)) for name in _SETTINGS}
    return of_model(trainer.model) | of_optimizers(given) | of_data(trainer.train_dataset) | settings


def _refuse_uploaded_folder(trainer: "Trainer", folder: Path) -> None:
    output = Path(trainer.args.output_dir).resolve()
    if (
        trainer.args.push_to_hub
        and folder.is_relative_to(output)
        and not str(folder.relative_to(output)).startswith("_")
    ):
        raise FolderError(
            f"push_to_hub would publish the saves in {folder} with all of output_dir. Give the job a folder outside "
            f"it, or one whose name begins with an underscore, such as {output / '_job'}."
        )
