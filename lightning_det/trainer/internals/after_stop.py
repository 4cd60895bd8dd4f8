"""A stop's checkpoint is the run's last state, so nothing could prove its resume. These steps are the proof."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from lightning_det.core.ledger import Ledger
from lightning_det.ledger.recorder import Recorder
from lightning_det.state.generators import ModelGenerators
from lightning_det.state.modes import Modes
from lightning_det.trainer.alarm import Alarm
from lightning_det.trainer.internals.exceptions import saves_have_succeeded
from lightning_det.trainer.internals.position import Position
from lightning_det.trainer.internals.withholding import outputs_withheld

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

SECONDS = 10.0
# The ranks try to end at a boundary this long before the alarm would interrupt them.
_SECONDS_TO_AGREE = 1.0


class StepsAfterStop:
    """They are the loop's own next steps, with all hooks, validations and epoch ends between them."""

    def __init__(
        self,
        trainer: "Trainer",
        steps: int,
        position: Position,
        ledger: Ledger,
        recorder: Recorder,
        generators: ModelGenerators,
        modes: Modes,
    ) -> None:
        self._trainer, self._steps, self._position = trainer, steps, position
        self._ledger, self._recorder, self._generators, self._modes = ledger, recorder, generators, modes
        self._saved_paths: set[str] = set()
        self._checkpoint_lacks_steps = self._stopping_hooks_did_harm = False
        self._generators_at_stop: dict[str, Any] | None = None
        self._step_began = self._shortest_step = 0.0
        self._steps_left = 0
        self._alarm: Alarm | None = None
        self._timing, self._withholding = ExitStack(), ExitStack()

    def note_step_start(self) -> None:
        self._checkpoint_lacks_steps, self._step_began = False, time.monotonic()

    def note_step_end(self) -> None:
        took = time.monotonic() - self._step_began
        self._shortest_step = min(took, self._shortest_step or took)
        self._steps_left -= 1

    @contextmanager
    def saving(self, path: Any, *, weights_only: bool) -> Iterator[None]:
        if self._generators_at_stop:
            self._generators.load_state_dict(self._generators_at_stop)
        yield
        self._saved_paths.add(os.path.abspath(str(path)))
        self._checkpoint_lacks_steps |= not weights_only

    @contextmanager
    def around_stopping_hooks(self) -> Iterator[None]:
        """A resume does not run them, so what they draw is undone, and what else they change rules the steps out."""
        before, self._generators_at_stop = self._state(), self._generators.state_dict()
        try:
            yield
        finally:
            self._generators.load_state_dict(self._generators_at_stop)
            self._generators_at_stop = None
        self._stopping_hooks_did_harm = self._state() != before

    def _state(self) -> Any:
        return self._recorder.state().digests(), self._modes.state_dict()

    @property
    def are_possible(self) -> bool:
        fits = self._shortest_step + _SECONDS_TO_AGREE < SECONDS
        return self._steps > 0 and fits and self._position.has_batches_to_come()

    def are_needed(self) -> bool:
        """Returns only when the checkpoint is safe."""
        wanted = self._checkpoint_lacks_steps and not self._stopping_hooks_did_harm and self.are_possible
        return wanted and saves_have_succeeded(self._trainer)

    def withhold_outputs(self) -> None:
        self._withholding.enter_context(outputs_withheld(self._trainer, self._saved_paths))

    def begin(self, at_deadline: BaseException | Callable[[], None]) -> None:
        self._steps_left, self._alarm = self._steps, (alarm := Alarm(SECONDS))
        if isinstance(at_deadline, BaseException):
            self._timing.enter_context(alarm.raising(at_deadline))
        else:
            self._timing.enter_context(alarm.calling(at_deadline))

    @property
    def are_done(self) -> bool:
        """On this rank. A step is not begun unless it can be expected to end in time."""
        if not self._alarm:
            return False
        is_late = time.monotonic() + self._shortest_step + _SECONDS_TO_AGREE >= self._alarm.deadline
        return is_late or self._steps_left <= 0 or not self._position.has_batches_to_come()

    @property
    def are_overdue(self) -> bool:
        return self._alarm is not None and time.monotonic() >= self._alarm.deadline

    def hurry(self) -> None:
        """Safe in a signal handler."""
        if alarm := self._alarm:
            grace = _SECONDS_TO_AGREE if self._trainer.world_size > 1 else 0
            alarm.deadline = min(alarm.deadline, time.monotonic() + grace)

    def stop_clock(self) -> None:
        self._alarm = None
        self._timing.close()

    def store(self) -> None:
        """Called on all ranks. A remote ledger uploads a part when the next one begins."""
        self._ledger.agree()
        self._ledger.part_from(self._position.batches)

    def close(self) -> None:
        self.stop_clock()
        self._withholding.close()
