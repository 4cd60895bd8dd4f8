"""Adds this package's entry to each checkpoint that the Trainer writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from lightning_det.core.entry import Entry, any_rank_in
from lightning_det.core.run import Run
from lightning_det.ledger.environment import changes
from lightning_det.objects.shadowing import overriding
from lightning_det.state.stateful import Point
from lightning_det.transformers.folders import mark_as_unfinished, write_entry
from lightning_det.transformers.host import TransformersHost, batching_of

if TYPE_CHECKING:
    from transformers import Trainer

_FROM_A_HOOK = "a hook saved it by itself. Have the hook set control.should_save instead"


def why_not_exact(trainer: "Trainer", entry: Entry | None) -> str | None:
    """Why a resume is left to the Trainer, or None."""
    if not entry and trainer.args.save_only_model:
        return "with save_only_model a checkpoint has no optimizer, generators or data position"
    if not entry:
        return "it was saved without lightning_det. Checkpoints that are saved from now on resume exactly"
    if trainer.args.ignore_data_skip:
        return "ignore_data_skip begins the epoch again"
    saved = any_rank_in(entry)["environment"]
    batching = batching_of(trainer)
    return entry["inexact"] or "; ".join(changes({name: saved[name] for name in batching}, batching)) or None


def entry_of(run: Run, *, flaw: str | None = None, whole_on_each_rank: bool = False) -> Entry:
    """The Trainer clears only its model's gradients. Those of other parameters go on into the next step."""
    return run.entry(Point(flaw=flaw, is_accumulating=True), whole_on_each_rank=whole_on_each_rank)


class Checkpoints:
    def __init__(self, trainer: "Trainer", run: Run, host: TransformersHost) -> None:
        self._trainer = trainer
        self._run = run
        self._host = host
        self._flaw: str | None = _FROM_A_HOOK
        self._folder: str | None = None  # that has been written since the last step
        self.has_saved_here = False

    def load_again(self, folder: str) -> None:
        """The weights and the optimizer. DeepSpeed's are left, and the restore names what differs."""
        trainer = self._trainer
        if not trainer.is_deepspeed_enabled:
            trainer._load_from_checkpoint(folder, trainer.model_wrapped if trainer.is_fsdp_enabled else None)
            trainer._load_optimizer_and_scheduler(folder)
            self._run.order.reload_optimizers()

    def between_steps(self) -> AbstractContextManager[None]:
        """Around the code in which the Trainer saves. A resume cannot begin anywhere else."""
        self.has_saved_here = False
        return self._with_flaw(None)

    def inside_evaluation(self) -> AbstractContextManager[None]:
        return self._with_flaw(_FROM_A_HOOK)

    @contextmanager
    def _with_flaw(self, flaw: str | None) -> Iterator[None]:
        outer = self._flaw
        self._flaw = flaw
        try:
            yield
        finally:
            self._flaw = outer

    def save(self, stock: Callable[..., None], model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        trainer = self._trainer
        self._folder = None
        with self._run.rngs_preserved():
            entry = self._entry()  # a run that has diverged raises here, before it overwrites any file

            def save_rng_state(stock_save: Callable[[str], None], folder: str) -> None:
                stock_save(folder)
                self._folder = folder
                self._write(entry)

            with overriding(trainer, save_model=self._save_model, _save_rng_state=save_rng_state):
                stock(model, trial, *arguments, **options)
        self.has_saved_here = self._flaw is None
        if self._folder:
            self._run.warn_of_unsaved(entry, None)

    def _save_model(self, stock: Callable[..., None], output_dir: Any = None, *arguments: Any, **options: Any) -> None:
        """The Trainer begins each checkpoint with this."""
        trainer = self._trainer
        if trainer.args.should_save and str(output_dir).endswith(f"checkpoint-{trainer.state.global_step}"):
            mark_as_unfinished(output_dir)
        stock(output_dir, *arguments, **options)

    def on_save(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A resume does not call these hooks again, so the entry is written anew with what they have changed."""
        from transformers import TrainerCallback

        with self._run.rngs_preserved():
            control = stock(*arguments, **options)
        hooks = (getattr(type(callback), "on_save", None) for callback in self._host.callbacks().values())
        is_hooked = any(hook is not TrainerCallback.on_save for hook in hooks)
        if self._folder and any(self._run.ranks.exchange(is_hooked)):
            with self._run.rngs_preserved():
                self._write(self._entry())
        return control

    def _entry(self) -> Entry:
        return entry_of(self._run, flaw=self._flaw, whole_on_each_rank=self._trainer.args.save_on_each_node)

    def _write(self, entry: Entry) -> None:
        if self._folder and self._trainer.args.should_save and os.path.isdir(self._folder):  # a hook may have moved it
            write_entry(self._folder, entry)
