"""A stop's checkpoint is the run's last state, so nothing can prove its resume, unless the user asks for more steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_det.core.run import Run
from lightning_det.state.rngs import RngState
from lightning_det.trainer.internals.exceptions import saves_have_succeeded
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.internals.position import FitPosition
from lightning_det.trainer.listeners import named_callbacks
from lightning_det.trainer.namespaces import in_namespace_of
from lightning_det.trainer.phases import Phase

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_BATCH = {Phase.BATCH_START, Phase.STEP, Phase.BATCH_END}
# The phases between a stop and the end of the next step. After a stop in any other phase, a validation comes first.
_PHASES_AHEAD = {Phase.BETWEEN_BATCHES: _BATCH, Phase.BETWEEN_EPOCHS: {Phase.EPOCH_START, *_BATCH}}


class StepsAfterStop:
    """Tells whether the loop may take another step. It runs as in any training, with all its hooks and outputs."""

    def __init__(self, trainer: "Trainer", run: Run, position: FitPosition, hooks: Hooks) -> None:
        self._trainer = trainer
        self._run = run
        self._position = position
        self._hooks = hooks
        self._steps = run.options.steps_after_stop
        self._batches_at_save: int | None = None  # of the latest full checkpoint
        self._stopping_hooks_did_harm = False
        self._rngs_at_stop: RngState | None = None
        self._phases_with_users_saves: set[Phase] = set()
        self._batches_at_stop = 0

    @contextmanager
    def saving(self, *, weights_only: bool) -> Iterator[None]:
        if self._rngs_at_stop:
            self._run.rngs.load_state_dict(self._rngs_at_stop)
        if not self._follows_schedule(self._hooks.running(Phase.BATCH_END.value)):
            self._phases_with_users_saves.add(self._position.phase)
        yield
        if not weights_only:
            self._batches_at_save = self._position.batches

    def _follows_schedule(self, saver: object) -> bool:
        stock = in_namespace_of(self._trainer, "callbacks.ModelCheckpoint")
        return getattr(type(saver), Phase.BATCH_END.value, None) is stock.on_train_batch_end

    @contextmanager
    def around_stopping_hooks(self) -> Iterator[None]:
        """A resume does not run the hooks of a stop. So their draws are undone, and any other change bars the steps."""
        before = self._state()
        self._rngs_at_stop = self._run.rngs.state_dict()
        try:
            yield
        finally:
            self._run.rngs.load_state_dict(self._rngs_at_stop)
            self._rngs_at_stop = None
        self._stopping_hooks_did_harm = self._state() != before

    def _state(self) -> Any:
        return self._run.recorder.state().digests(), self._run.modes.state_dict()

    @property
    def are_possible(self) -> bool:
        """Whether a step comes next on this rank, and no save is expected in it."""
        ahead = _PHASES_AHEAD.get(self._position.phase)
        if not (self._steps and ahead and self._position.has_steps_left()):
            return False
        # When the user's own code will save again cannot be foreseen.
        if ahead & self._phases_with_users_saves:
            return False
        return not any(map(self._is_due, named_callbacks(self._trainer, "ModelCheckpoint").values()))

    def _is_due(self, saver: Any) -> bool:
        """Whether this ModelCheckpoint may save at the end of the next batch, in which each optimizer may step."""
        trainer = self._trainer
        if (every := saver._every_n_train_steps) > 0:
            return trainer.global_step % every + len(trainer.optimizers) >= every
        if saver._train_time_interval is None or saver._last_time_checked is None:
            return False
        return time.monotonic() - saver._last_time_checked >= saver._train_time_interval.total_seconds()

    def are_needed(self) -> bool:
        """Whether to take the steps. It waits until the stop's checkpoint is written."""
        is_last_step_saved = self._batches_at_save == self._position.batches
        wanted = is_last_step_saved and not self._stopping_hooks_did_harm and self.are_possible
        return wanted and saves_have_succeeded(self._trainer)

    def begin(self) -> None:
        self._batches_at_stop = self._position.batches

    @property
    def are_done(self) -> bool:
        """Whether this rank has taken all its steps after the stop, or can take no more."""
        return self._position.batches - self._batches_at_stop >= self._steps or not self.are_possible

    def store(self) -> None:
        """Called on all ranks. A kill may follow, so the records are synced as for a checkpoint."""
        self._run.ledger.agree()
        self._run.ledger.sync()
