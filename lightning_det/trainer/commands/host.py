"""A call of `Trainer.fit`, as a command sees it."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_det.core.run import Run
from lightning_det.objects.owners import owner_of
from lightning_det.trainer.callback import Deterministic
from lightning_det.trainer.fit import Fit
from lightning_det.trainer.internals.logged import validation_metrics
from lightning_det.trainer.internals.names import MODULE_BOOKKEEPING
from lightning_det.trainer.listeners import callbacks_of, datamodule_of, named_callbacks

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class ObservedFit:
    """Implements `CommandHost` of `diagnose/inside/host.py`, which describes each method."""

    why_no_resume: str | None = None

    def __init__(self, trainer: "Trainer", deterministic: Deterministic) -> None:
        self._trainer = trainer
        self._deterministic = deterministic

    @property
    def _fit(self) -> Fit:
        assert self._deterministic._fit
        return self._deterministic._fit

    @property
    def run(self) -> Run:
        return self._fit.run

    def world_size(self) -> int:
        return self._trainer.world_size

    def resumed_from(self) -> str | None:
        path = self._trainer.ckpt_path
        return str(path) if path else None

    def batches_per_step(self) -> int:
        return self._trainer.accumulate_grad_batches

    def steps_left(self) -> float:
        """Lightning's `estimated_stepping_batches` refuses some trainers, and may set the data up."""
        trainer = self._trainer
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
        by_epochs = epochs * trainer.num_training_batches / trainer.accumulate_grad_batches
        by_steps = trainer.max_steps if trainer.max_steps >= 0 else math.inf
        left = min(by_epochs, by_steps) - trainer.global_step
        return left if left > 0 else math.inf

    def pulls_of_batch(self) -> range:
        return self._fit.loading.consumed_in_batch()

    def step_function(self) -> Callable[..., Any]:
        return self._trainer.lightning_module.training_step

    def monitored_metrics(self) -> list[str]:
        watchers = (*callbacks_of(self._trainer), *self._trainer.lr_scheduler_configs)
        names = (getattr(watcher, "monitor", None) for watcher in watchers)
        return sorted({name for name in names if isinstance(name, str)})

    def validation_metrics(self) -> Mapping[str, Any]:
        return validation_metrics(self._trainer.fit_loop.epoch_loop.val_loop)

    def users_objects(self) -> dict[str, Any]:
        trainer = self._trainer
        loaders = self._fit.loading.users_loaders()
        numbered_loaders = {f"train_dataloader[{number}]": item for number, item in enumerate(loaders)}
        return {
            "self": trainer.lightning_module,
            "datamodule": datamodule_of(trainer),
            **{name: item for name, item in named_callbacks(trainer).items() if not _is_frameworks(item)},
            **{f"optimizers[{number}]": item for number, item in enumerate(trainer.optimizers)},
            **{f"schedulers[{number}]": item.scheduler for number, item in enumerate(trainer.lr_scheduler_configs)},
            **({"train_dataloader": loaders[0]} if len(loaders) == 1 else numbered_loaders),
        }

    def own_prefixes(self) -> tuple[str, ...]:
        """What Lightning keeps in a module, and the hooks that are muted during a save."""
        return (*MODULE_BOOKKEEPING, "on_")

    def save_checkpoint(self, path: Path) -> None:
        self._trainer.save_checkpoint(path)

    def close(self) -> None:
        self._fit.close()
        self._trainer.strategy.checkpoint_io.teardown()  # waits for a save in the background


def _is_frameworks(callback: object) -> bool:
    return owner_of(str(type(callback).__module__), "") in ("torch", "lightning")
