"""`attach`: checks its arguments, and gives each call of `train` a `Training`."""

import os
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from lightning_det.autoresume.settings import settings_of
from lightning_det.core.job_options import DEFAULT_INTERVAL
from lightning_det.core.messages import Messages
from lightning_det.core.observer import HookObserver
from lightning_det.core.options import Options, Policy, Requirement
from lightning_det.ledger.report import Report
from lightning_det.ledger.store import PRIVATE_FOLDER
from lightning_det.mode import Mode, refuse_xla
from lightning_det.objects.owners import is_from
from lightning_det.objects.shadowing import overriding
from lightning_det.transformers.autoresume import Autoresume
from lightning_det.transformers.folders import whole_checkpoint
from lightning_det.transformers.names import check_version
from lightning_det.transformers.training import Training

if TYPE_CHECKING:
    from transformers import Trainer


def attach(
    trainer: "Trainer",
    *,
    on_divergence: Policy = "auto",
    ledger_dir: str | os.PathLike | None = None,
    every_n_steps: int = 1,
    per_rank_streams: bool = False,
    warn_only: bool = False,
    fill_uninitialized_memory: bool = False,
    kernels: bool = True,
    portable_dropout: bool = False,
    steps_after_stop: int = 0,
    track: Sequence[str] = (),
    ignore: Sequence[str] = (),
    branch: str | None = None,
    require: Requirement | None = None,
    autoresume: str | os.PathLike | None = None,
    autoresume_every: int | str = DEFAULT_INTERVAL,
) -> "Attached":
    """Makes a `transformers.Trainer` repeat and resume bit for bit, and proves each resume against a ledger.

    The options are those of `Deterministic`. The default `ledger_dir` is `<output_dir>/_lightning_det`.
    """
    options = Options(
        on_divergence,
        ledger_dir,
        every_n_steps,
        per_rank_streams,
        warn_only=warn_only,
        fill_uninitialized_memory=fill_uninitialized_memory,
        kernels=kernels,
        portable_dropout=portable_dropout,
        steps_after_stop=steps_after_stop,
        track=track,
        ignore=ignore,
        branch=branch,
        require=require,
        autoresume=autoresume,
        autoresume_every=autoresume_every,
    )
    if not is_from(("transformers",), "Trainer", trainer):
        raise TypeError(
            f"attach takes a transformers.Trainer that is already built, not {type(trainer).__qualname__} of "
            f"{type(trainer).__module__}. Lightning's Trainer takes callbacks=[Deterministic()], and a loop of your "
            "own DeterministicLoop."
        )
    if attached_to(trainer):
        raise ValueError("This trainer is attached already. Call attach once, with all its options.")
    return Attached(trainer, options)


def attached_to(trainer: "Trainer") -> "Attached | None":
    return vars(trainer).get("_lightning_det")


class Attached:
    """`report` has the outcome of the latest `train`: `status`, `reason`, `verified_steps`, `lost` and `divergence`."""

    def __init__(self, trainer: "Trainer", options: Options) -> None:
        self.report = Report()
        self.options = options
        self.observer = HookObserver()  # `check` and `replay` put theirs here
        self.training: Training | None = None  # while one runs
        self._trainer = trainer
        self._messages = Messages(trainer.is_world_process_zero())
        check_version(trainer, self._messages)
        refuse_xla(trainer.args.device)
        self._apply_mode()
        vars(trainer)["_lightning_det"] = self
        vars(trainer)["train"] = update_wrapper(partial(self.train, trainer.train), trainer.train)

    def _apply_mode(self) -> None:
        options = self.options
        Mode(options.warn_only, options.fill_uninitialized_memory, options.kernels, options.portable_dropout).apply()

    def train(self, stock: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Takes the place of the trainer's `train`, which is `stock`."""
        trainer = self._trainer
        autoresume = self._autoresume(trial=arguments[0] if arguments else options.get("trial"))
        with closing(autoresume.saver) if autoresume else nullcontext():
            checkpoint = autoresume.choose_checkpoint() if autoresume else None
            if resume_from_checkpoint and not checkpoint:
                checkpoint = whole_checkpoint(resume_from_checkpoint, trainer.args.output_dir, self._messages)
            with overriding(trainer, _inner_training_loop=partial(self._attempt, autoresume)):
                return stock(checkpoint, *arguments, **options)

    def _autoresume(self, trial: Any) -> Autoresume | None:
        settings = settings_of(self.options)
        if not settings or settings.folder.is_in_fit:
            return None
        if trial is not None:
            self._messages.warn("the trials of a hyperparameter search are not saved, and a new start repeats them.")
            return None
        return Autoresume(self._trainer, settings, self._messages)

    def _attempt(self, autoresume: Autoresume | None, stock: Any, *arguments: Any, **options: Any) -> Any:
        """`auto_find_batch_size` may make several attempts in one `train`."""
        self._apply_mode()
        self.report = Report()
        # The Trainer pushes all of its output folder to the Hub, except names that begin with an underscore.
        root = autoresume.settings.folder.path if autoresume else self._trainer.args.output_dir
        with_ledger = replace(self.options, ledger_dir=self.options.ledger_dir or os.path.join(root, PRIVATE_FOLDER))
        self.training = Training(self._trainer, with_ledger, self.report, self.observer, autoresume)
        try:
            return self.training.run_loop(partial(stock, *arguments, **options))
        finally:
            self.training = None
