"""Tells a command's observer of Lightning's hooks."""

from typing import TYPE_CHECKING, Any

from lightning_det.core.observer import HookObserver
from lightning_det.trainer.callback import Callback
from lightning_det.trainer.commands.host import ObservedFit

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class ObservingCallback(Callback):
    """Stands first among the callbacks, so that the script's own do nothing after the last step."""

    def __init__(self, fit: ObservedFit, observer: HookObserver) -> None:
        self._fit = fit
        self._observer = observer

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned workers may be sent the whole trainer, and have no use for the observer.
        return object, ()

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._observer.on_setup()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        run = self._fit.run
        run.observers.append(self._observer)
        self._observer.on_training_start()
        self._observer.on_training_data(run.data.slots[run.host.training_slot])

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        self._observer.on_batch_start(batch)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._observer.on_batch_end()

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self._observer.on_validation_start()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self._observer.on_validation_end()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._observer.on_training_end()

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._observer.on_run_end()
