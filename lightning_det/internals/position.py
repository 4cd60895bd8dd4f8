"""Where the fit loop stands, as a phase and Lightning's own counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from lightning_det.internals.callbacks import lasting_stop, stop_still_holds
from lightning_det.internals.hooks import Hooks

# A phase that bears a hook's name lasts for that hook's round.
BEFORE_TRAINING = "before training"
TRAIN_START = "on_train_start"
EPOCH_START = "on_train_epoch_start"
BETWEEN_BATCHES = "between batches"
BATCH_START = "on_train_batch_start"
STEP = "step"
BATCH_END = "on_train_batch_end"
STEP_DONE = "step done"
VALIDATION = "validation"
VALIDATION_EPOCH_END = "on_validation_epoch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
BETWEEN_EPOCHS = "between epochs"
TRAIN_END = "on_train_end"

ENDING_VALIDATION = (VALIDATION_EPOCH_END, VALIDATION_END)
AMONG_BATCHES = (BETWEEN_BATCHES, BATCH_START, BATCH_END, STEP_DONE, *ENDING_VALIDATION)
INSIDE_EPOCH = (EPOCH_START, *AMONG_BATCHES, EPOCH_END)
_HOOK_ROUNDS = (TRAIN_START, EPOCH_START, BATCH_START, BATCH_END, EPOCH_END)
_COUNTS = ("ready", "started", "processed", "completed")


@dataclass
class Point:
    """A phase, and who has yet to be called in it (None for everyone). `flaw` says why it is not exact."""

    phase: str
    pending: list[str] | None = None
    flaw: str | None = None


class Position:
    def __init__(self, trainer: Any, hooks: Hooks) -> None:
        self._trainer, self._hooks = trainer, hooks
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.phase = BEFORE_TRAINING
        self.step_at_batch_start = 0
        self.resumed: Point | None = None  # until the interrupted part has been finished

    @property
    def batches(self) -> int:
        """The training batches begun since the start of the run."""
        return self._epoch.batch_progress.total.ready

    @property
    def batch_idx(self) -> int:
        return self._epoch.batch_idx

    @property
    def batch_begun(self) -> bool:
        return self.batches > self._epoch.batch_progress.total.completed

    @property
    def accumulating(self) -> bool:
        return self._epoch.batch_progress.current.ready > 0 and self._epoch._should_accumulate()

    def resuming(self, *phases: str) -> Point | None:
        return self.resumed if self.resumed and self.resumed.phase in phases else None

    def now(self) -> Point:
        phase, hooks = self.phase, self._hooks
        if phase == BEFORE_TRAINING:
            return Point(TRAIN_START)
        if phase == VALIDATION:
            return self._in_validation()
        if phase in _HOOK_ROUNDS and (running := hooks.current(phase)):
            return Point(phase, [] if phase == BATCH_END else list(hooks.after(phase, running[1])))
        if phase in (*_HOOK_ROUNDS, STEP):
            updated = self._trainer.global_step != self.step_at_batch_start
            nearest = phase if phase != STEP else BATCH_END if updated else BATCH_START
            return Point(nearest, None, "it was saved inside a half-done step")
        return Point(phase)

    def _in_validation(self) -> Point:
        """VALIDATION means that it has to be run again: hooks that follow may need what its batches collected."""
        if running := self._hooks.current(*ENDING_VALIDATION):
            pending = list(self._hooks.after(*running[:2]))
            if running[0] == VALIDATION_END or not pending:
                return Point(running[0], pending)
        return Point(VALIDATION)

    def epoch_has_batches_left(self, phase: str) -> bool:
        return phase == BATCH_START or (phase in AMONG_BATCHES and not self._epoch._num_ready_batches_reached())

    def capture(self, point: Point) -> dict[str, Any]:
        progress = self._fit.state_dict()
        progress["state_dict"] = {}
        batches, epochs = progress["epoch_loop.batch_progress"], progress["epoch_progress"]
        for scope in ("total", "current"):
            if point.phase == BATCH_START:
                batches[scope] = dict.fromkeys(_COUNTS, batches[scope]["completed"])
                batches["is_last_batch"] = False
            elif point.phase == BATCH_END:
                ready = batches[scope]["ready"]
                batches[scope] = dict.fromkeys(_COUNTS, ready) | {"completed": ready - 1}
            elif point.phase in (EPOCH_START, EPOCH_END):
                done = epochs[scope]["completed"]
                started = done + (point.phase == EPOCH_END)
                epochs[scope] = {"ready": done + 1, "started": started, "processed": done, "completed": done}
        val_loop = self._epoch.val_loop
        return {
            "phase": point.phase,
            "pending": point.pending,
            "progress": progress,
            "stop": lasting_stop(self._trainer),
            "validated": [val_loop._has_run, dict(val_loop._seen_batches_per_dataloader)],
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._fit.load_state_dict(deepcopy(saved["progress"]))
        self.switch_off_restart_logic()
        self._trainer.should_stop = self._trainer.should_stop or stop_still_holds(self._trainer, saved["stop"])
        self.resumed = Point(saved["phase"], saved["pending"])

    def load_validation_counts(self, saved: dict[str, Any]) -> None:
        val_loop = self._epoch.val_loop
        val_loop._has_run, seen = saved["validated"]
        val_loop._seen_batches_per_dataloader.update(seen)

    def switch_off_restart_logic(self) -> None:
        """It guesses the phase from the counters, and often wrongly."""
        epoch = self._epoch
        for loop in (self._fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            loop.reset_restart_stage()

    def has_steps_left(self) -> bool:
        trainer, epochs = self._trainer, self._fit.epoch_progress.current.completed
        stopped = trainer.should_stop and self._fit._can_stop_early
        return not (stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= epochs)

    def rescale_epoch(self, ratio: float) -> int:
        """After a change of world size, the same share of the epoch is another number of batches."""
        progress, last = self._epoch.batch_progress, self._fit.max_batches
        ready = last if progress.is_last_batch and last != float("inf") else round(progress.current.ready * ratio)
        progress.current.increment_by(int(min(max(ready, bool(progress.current.ready)), last)) - progress.current.ready)
        return progress.current.ready

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        counts = self._fit.epoch_progress.current
        actual = counts.completed, counts.processed
        counts.completed = counts.processed = epoch
        try:
            yield
        finally:
            counts.completed, counts.processed = actual
