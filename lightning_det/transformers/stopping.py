"""SIGTERM, or submitit's signal: the step ends and is saved, and the program goes on as without this package."""

import signal
import threading
from typing import TYPE_CHECKING, NoReturn

from lightning_det.core.run import Run
from lightning_det.core.submitit import Requeue

if TYPE_CHECKING:
    from transformers import Trainer


class Terminated(BaseException):
    """Leaves the Trainer's loop, so that no hook takes the half-trained model for a finished one."""


class Stopping:
    def __init__(self, trainer: "Trainer", run: Run, *, has_autoresume: bool) -> None:
        self._trainer = trainer
        self._run = run
        self._submitit = Requeue(run.stops, run.ranks)
        self._steps_left: int | None = None  # from the stop's checkpoint on
        args = trainer.args
        self._returns = args.enable_jit_checkpoint  # from `train`, where SIGTERM would otherwise end the process
        has_checkpoints = not (args.save_strategy == "no" or args.save_only_model)
        self.saves_to_output_dir = self._returns or (has_checkpoints and not has_autoresume)
        self._is_wanted = self.saves_to_output_dir or has_autoresume
        is_trainers = getattr(signal.getsignal(signal.SIGTERM), "__module__", "").startswith("transformers.")
        if is_trainers and threading.current_thread() is threading.main_thread():
            # The Trainer's own handler has it save inside a step, and each rank at a moment of its own.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._is_wanted:
            run.stops.catch(signal.SIGTERM)
            self._submitit.defer()

    @property
    def has_begun(self) -> bool:
        return self._steps_left is not None

    def is_due(self) -> bool:
        """Called on all ranks after each step."""
        return self._is_wanted and self._run.stops.agreed()

    def begin(self, *, can_go_on: bool) -> None:
        """The checkpoint is written."""
        self._run.ledger.agree()  # no rank may end the job while another still writes
        self._steps_left = self._run.options.steps_after_stop
        self._end_unless(can_go_on)

    def after_further_step(self, *, can_go_on: bool) -> None:
        if self._steps_left:
            self._steps_left -= 1
        self._end_unless(can_go_on)

    def _end_unless(self, can_go_on: bool) -> None:
        if can_go_on and self._steps_left and not self._run.stops.came_again:
            return
        self._run.ledger.agree(final=True)
        if any(self._run.ranks.exchange(self._submitit.is_due)):
            raise self._submitit.hand_over()
        if not self._returns:
            raise Terminated
        self._trainer.control.should_training_stop = True

    def pass_on_late_signal(self) -> None:
        """Called once the run is closed. The signal may have come after the last step."""
        self._submitit.pass_on_late_signal()
        if signal.SIGTERM in self._run.stops.received and not self._returns:
            terminate()


def terminate() -> NoReturn:
    signal.raise_signal(signal.SIGTERM)
    raise SystemExit(128 + signal.SIGTERM)  # a container's first process survives the signal
