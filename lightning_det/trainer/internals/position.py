"""Where the fit loop stands, as a point and Lightning's own counters."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.core.entry import Snapshot
from lightning_det.core.host import Position
from lightning_det.ledger.record import When
from lightning_det.trainer.internals.callbacks import is_batch_norm_epoch, lasting_stop, stop_still_holds
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.phases import AMONG_BATCHES, ENDING_VALIDATION, FitPoint, Phase, Todo

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

BEFORE_VALIDATION = "before validation"  # the name of a mark
# A validation has its own modes and rngs, and gives training's back afterwards.
_REPLACED_BY_VALIDATION = ("modes", "generators")
_HOOK_ROUNDS = (Phase.TRAIN_START, Phase.EPOCH_START, Phase.BATCH_START, Phase.BATCH_END, Phase.EPOCH_END)
_COUNTS = ("ready", "started", "processed", "completed")


def validates_by_time(trainer: "Trainer") -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def broadcasts_sigterm(trainer: "Trainer") -> bool:
    """Newer releases of Lightning ask the ranks about it in every step."""
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor") and torch.distributed.is_initialized()


class FitPosition(Position):
    def __init__(self, trainer: "Trainer", hooks: Hooks) -> None:
        self.phase = Phase.BEFORE_TRAINING
        self.todo = Todo()
        self.goes_on_at_limit = False  # with the validation and the hooks that are left, which Lightning would skip
        self._trainer = trainer
        self._hooks = hooks
        self._fit: Any = trainer.fit_loop
        self._epoch: Any = trainer.fit_loop.epoch_loop
        self._stop_asked_for: bool | None = None
        self._was_loaded_at_limit = False
        self._step_at_batch_start = 0

    def begin_batch(self) -> None:
        self.phase = Phase.BATCH_START
        self._step_at_batch_start = self._trainer.global_step

    @property
    def batches(self) -> int:
        return self._epoch.batch_progress.total.ready

    @property
    def batch_idx(self) -> int:
        return self._epoch.batch_idx

    def when(self, batch: int, moment: int) -> When:
        return When(batch, moment, self._trainer.global_step, self._trainer.current_epoch, self.batch_idx)

    def present(self) -> FitPoint:
        """The point of the save that is going on."""
        phase = self.phase
        if phase is Phase.BEFORE_TRAINING:
            return self._point(Phase.TRAIN_START)
        if phase is Phase.VALIDATION:
            return self._in_validation()
        if phase is Phase.STEP:
            has_updated = self._trainer.global_step != self._step_at_batch_start
            return self._half_done(Phase.BATCH_END if has_updated else Phase.BATCH_START)
        if phase in _HOOK_ROUNDS:
            pending = self._hooks.due_after_saver(phase.value)
            return self._half_done(phase) if pending is None else self._point(phase, pending)
        return self._point(phase)

    def for_mark(self) -> FitPoint:
        return replace(self._point(self.phase), is_mark=True)

    def end(self) -> FitPoint:
        return self._point(Phase.TRAIN_END)

    def _half_done(self, nearest: Phase) -> FitPoint:
        point = self._point(nearest, [] if nearest is Phase.BATCH_END else None)
        return replace(point, flaw="it was saved inside a half-done step")

    def _in_validation(self) -> FitPoint:
        """The validation runs again, unless only hooks are left that cannot need what its batches collected."""
        pending = self._hooks.due_after_saver(Phase.VALIDATION_END.value)
        if pending is not None:
            return self._point(Phase.VALIDATION_END, pending)
        if self._hooks.due_after_saver(Phase.VALIDATION_EPOCH_END.value) == []:
            return self._point(Phase.VALIDATION_EPOCH_END, [])
        return replace(self._point(Phase.VALIDATION), mark=BEFORE_VALIDATION)

    def _point(self, phase: Phase, pending: list[str] | None = None) -> FitPoint:
        has_begun_batch = self.batches > self._epoch.batch_progress.total.completed
        point = FitPoint(
            phase=phase,
            pending=pending,
            repeats_batch=phase is Phase.BATCH_START and has_begun_batch,
            is_accumulating=self._is_accumulating(phase),
        )
        if phase in ENDING_VALIDATION:
            return replace(point, is_in_validations_end=True, mark=BEFORE_VALIDATION, from_mark=_REPLACED_BY_VALIDATION)
        return point

    def _is_accumulating(self, phase: Phase) -> bool:
        has_ended_epoch = phase in (*AMONG_BATCHES, Phase.EPOCH_END) and not self.epoch_has_batches_left(phase)
        if is_batch_norm_epoch(self._trainer, self._trainer.current_epoch + has_ended_epoch):
            return True
        if phase is Phase.BATCH_START:  # a resume begins this batch again
            return self.batch_idx % self._trainer.accumulate_grad_batches > 0
        return phase in AMONG_BATCHES and self.batch_idx >= 0 and self._epoch._should_accumulate()

    def epoch_has_batches_left(self, phase: Phase) -> bool:
        return phase is Phase.BATCH_START or (phase in AMONG_BATCHES and not self._epoch._num_ready_batches_reached())

    def has_steps_left(self) -> bool:
        return self._is_within_limits(self._fit.epoch_progress.current.completed)

    def resumes_at_end(self) -> bool:
        """Whether the run had ended at the loaded checkpoint, or Lightning finds it at a limit there."""
        lightning_would_skip = self._was_loaded_at_limit and not self.goes_on_at_limit
        if not self.has_steps_left():
            return lightning_would_skip or self.todo.phase is Phase.TRAIN_END
        # A pause inside the last epoch, as by `max_time`, looks like the end to Lightning too.
        return lightning_would_skip and not self.epoch_has_batches_left(self.todo.phase)

    def _is_within_limits(self, epochs: int) -> bool:
        trainer = self._trainer
        stopped = trainer.should_stop and self._fit._can_stop_early
        return not (stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= self._fit.max_epochs <= epochs)

    def state_at(self, point: FitPoint) -> dict[str, Any]:
        progress = self._fit.state_dict()
        progress["state_dict"] = {}
        batches = progress["epoch_loop.batch_progress"]
        epochs = progress["epoch_progress"]
        for scope in ("total", "current"):
            if point.phase is Phase.BATCH_START:
                batches[scope] = dict.fromkeys(_COUNTS, batches[scope]["completed"])
                batches["is_last_batch"] = False
            elif point.phase is Phase.BATCH_END:
                ready = batches[scope]["ready"]
                batches[scope] = dict.fromkeys(_COUNTS, ready) | {"completed": ready - 1}
            elif point.phase in (Phase.EPOCH_START, Phase.EPOCH_END):
                done = epochs[scope]["completed"]
                started = done + (point.phase is Phase.EPOCH_END)
                epochs[scope] = {"ready": done + 1, "started": started, "processed": done, "completed": done}
        stop = lasting_stop(self._trainer)
        return {"phase": point.phase.value, "pending": point.pending, "progress": progress, "stop": stop}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also after `go_to`, since `on_train_start` may have moved the counters in between."""
        self._fit.load_state_dict(deepcopy(state["progress"]))
        self.switch_off_restart_logic()
        self.todo.begin(Phase(state["phase"]), state["pending"])

    def go_to(self, position: dict[str, Any]) -> bool:
        if self._stop_asked_for is None:
            self._stop_asked_for = self._trainer.should_stop
            # The counters are still Lightning's own, and it counts an epoch before the hooks of its end.
            self._was_loaded_at_limit = not self._is_within_limits(self._fit.epoch_progress.current.processed)
        self._trainer.should_stop = self._stop_asked_for or stop_still_holds(self._trainer, position["stop"])
        self.load_state_dict(position)
        return self.has_steps_left()

    def switch_off_restart_logic(self) -> None:
        """Lightning's own logic guesses the phase from the counters, and often wrongly."""
        epoch = self._epoch
        for loop in (self._fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            loop.reset_restart_stage()

    def rescale(self, saved: Snapshot, ratio: float) -> Snapshot:
        if Phase(saved["position"]["phase"]) not in AMONG_BATCHES:
            return saved
        position = deepcopy(saved["position"])
        data = saved["data"]
        last = self._fit.max_batches
        progress = position["progress"]["epoch_loop.batch_progress"]
        is_inside = "pulled" in data["position"]
        done = progress["current"]["ready"]
        ready = (
            last if progress["is_last_batch"] and last != float("inf") else round(done * (ratio if is_inside else 1))
        )
        ready = int(min(max(ready, bool(done)), last))
        progress["current"] = {name: count + ready - done for name, count in progress["current"].items()}
        loads_batch_again = "outputs" in (dict[str, Any](saved).get("batch_end") or ())
        pulled = ready - loads_batch_again
        data = data | {"position": {"pulled": pulled, "cursors": []}} if is_inside else data
        return saved | Snapshot(position=position, data=data)

    def epoch_of_train_start(self) -> int:
        """The epoch that Lightning's own resume shows to `on_train_start`, although ours has to finish the last one."""
        phase = self.todo.phase
        has_ended = phase in (Phase.BATCH_END, Phase.EPOCH_END) and not self.epoch_has_batches_left(phase)
        return self._trainer.current_epoch + has_ended

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        counts = self._fit.epoch_progress.current
        actual = counts.completed, counts.processed
        counts.completed = counts.processed = epoch
        try:
            yield
        finally:
            counts.completed, counts.processed = actual


class ValidationCounts:
    """How many batches each validation loader has given, which loggers take for the step."""

    def __init__(self, trainer: "Trainer") -> None:
        self._loop = trainer.fit_loop.epoch_loop.val_loop

    def state_dict(self) -> list[Any]:
        return [self._loop._has_run, dict(self._loop._seen_batches_per_dataloader)]

    def load_state_dict(self, state: list[Any]) -> None:
        self._loop._has_run, seen = state
        self._loop._seen_batches_per_dataloader.update(seen)
