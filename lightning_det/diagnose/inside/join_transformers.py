"""Joins a command to the script's `transformers.Trainer`. No other file of `diagnose/` imports that host."""

import os
from collections.abc import Callable, Mapping
from functools import partial, partialmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_det.core.run import Run
from lightning_det.diagnose.inside.faults import own_work
from lightning_det.diagnose.inside.host import options_under
from lightning_det.diagnose.inside.observers import observer_for
from lightning_det.diagnose.inside.process import prepare_training
from lightning_det.diagnose.inside.starting import checkpoint_to_load
from lightning_det.diagnose.job import Job
from lightning_det.diagnose.trace.sites import outermost_calls
from lightning_det.objects.holders import PublicNumbers
from lightning_det.objects.owners import is_defined_in, is_users_class
from lightning_det.objects.shadowing import overriding
from lightning_det.transformers.interface import Attached, attach, attached_to
from lightning_det.transformers.training import Training

if TYPE_CHECKING:
    from transformers import Trainer


def join(job: Job) -> None:
    """From now on, `train` does the job, and no Trainer writes to the Hub or to a tracker."""
    from transformers.trainer import Trainer
    from transformers.trainer_callback import CallbackHandler

    Trainer.train = partialmethod(_train, job, Trainer.train)
    for name in ("init_hf_repo", "push_to_hub", "_push_from_checkpoint"):
        setattr(Trainer, name, lambda *_, **__: None)
    CallbackHandler.add_callback = partialmethod(_add_unless_tracker, CallbackHandler.add_callback)
    outermost_calls.add("_inner_training_loop")


def _add_unless_tracker(handler: Any, stock: Callable[..., None], callback: Any) -> None:
    kind = callback if isinstance(callback, type) else type(callback)
    if not any(is_defined_in(("transformers.integrations",), base) for base in kind.__mro__):
        stock(handler, callback)


def _train(
    trainer: "Trainer",
    job: Job,
    stock: Callable[..., Any],
    resume_from_checkpoint: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    with own_work(job):
        prepare_training()
        scripts_own = attached_to(trainer)
        attached = scripts_own or attach(trainer)
        attached.options = options_under(job, attached.options)
        observed = _ObservedTraining(trainer, attached)
        added = None if scripts_own else "attach(trainer)"
        attached.observer = observer_for(job, observed, added=added)
    checkpoint = checkpoint_to_load(job, [trainer.args.output_dir], lambda: resume_from_checkpoint)
    train = partial(stock, trainer)
    if not scripts_own:
        train = partial(attached.train, train)
    return train(checkpoint, *arguments, **options)


class _ObservedTraining:
    """Implements `CommandHost`, which describes each method. One of its batches is a whole optimizer step."""

    def __init__(self, trainer: "Trainer", attached: Attached) -> None:
        self._trainer = trainer
        self._attached = attached
        self.why_no_resume: str | None = None
        if trainer.args.save_only_model or trainer.args.ignore_data_skip:
            self.why_no_resume = "with save_only_model or ignore_data_skip no resume is exact, so none was tried."

    @property
    def _training(self) -> Training:
        assert self._attached.training
        return self._attached.training

    @property
    def run(self) -> Run:
        return self._training.run

    def world_size(self) -> int:
        return self._trainer.args.world_size

    def resumed_from(self) -> str | None:
        return self._training.checkpoint

    def batches_per_step(self) -> int:
        return 1

    def steps_left(self) -> float:
        return self._trainer.state.max_steps - self._trainer.state.global_step + 1

    def pulls_of_batch(self) -> range:
        return self._training.pulls_of_batch()

    def step_function(self) -> Callable[..., Any]:
        defining: Any = next(kind for kind in type(self._trainer).__mro__ if "compute_loss" in vars(kind))
        return defining.compute_loss if is_users_class(defining) else type(self.run.host.model).forward

    def monitored_metrics(self) -> list[str]:
        name = self._trainer.args.metric_for_best_model
        return [f"eval_{name.removeprefix('eval_')}"] if name else []

    def validation_metrics(self) -> Mapping[str, Any]:
        history = self._trainer.state.log_history
        return history[-1] if history else {}

    def users_objects(self) -> dict[str, Any]:
        roots = self.run.host.roots() | {"trainer": PublicNumbers(self._trainer)}
        return {name or "model": root for name, root in roots.items()}

    def own_prefixes(self) -> tuple[str, ...]:
        return ("current_",)

    def save_checkpoint(self, path: Path) -> None:
        trainer = self._trainer
        with overriding(trainer, _get_output_dir=lambda *_, **__: os.fspath(path.parent)):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self.run.ranks.exchange(None)  # all ranks have written their files
        if self.run.ranks.rank == 0:
            path.with_name(f"checkpoint-{trainer.state.global_step}").rename(path)

    def close(self) -> None:
        self.run.close()
