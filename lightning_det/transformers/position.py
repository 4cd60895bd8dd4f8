"""Where the Trainer's loop stands. One optimizer step, with all its batches, counts as one batch of the core."""

from typing import TYPE_CHECKING, Literal, TypedDict

from lightning_det.core.host import Position
from lightning_det.ledger.record import When
from lightning_det.state.stateful import Point

if TYPE_CHECKING:
    from transformers import Trainer

# What is left of the epoch: steps and then its end, only its end (hooks, an evaluation and a save), or nothing.
Left = Literal["steps", "end", "nothing"]


class PositionState(TypedDict):
    steps: int
    epoch: int
    steps_in_epoch: int
    left: Left
    epochs_at_begin: float  # what `state.epoch` was as this epoch began
    unlogged_loss: float  # the sum since `last_logged`
    last_logged: int


class TrainerPosition(Position):
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.steps = 0  # those begun
        self.epoch = 0
        self.steps_in_epoch = 0
        self.left: Left = "steps"
        self.epochs_at_begin = 0.0
        self.has_stopped_for_good = False  # in an earlier start of the job

    @property
    def batches(self) -> int:
        return self.steps

    @property
    def is_at_limit(self) -> bool:
        return self.has_stopped_for_good or self._trainer.state.global_step >= self._trainer.state.max_steps

    def when(self, batch: int, moment: int) -> When:
        return When(batch, moment, self._trainer.state.global_step, self.epoch, self.steps_in_epoch - 1)

    def begin_epoch(self, epoch: int, steps_done: int) -> None:
        self.epoch = epoch
        self.steps_in_epoch = steps_done
        self.left = "steps"
        self.epochs_at_begin = self._trainer.state.epoch

    def begin_step(self) -> None:
        self.steps += 1
        self.steps_in_epoch += 1

    def state_at(self, point: Point) -> PositionState:
        return {
            "steps": self.steps,
            "epoch": self.epoch,
            "steps_in_epoch": self.steps_in_epoch,
            "left": self.left,
            "epochs_at_begin": self.epochs_at_begin,
            "unlogged_loss": self._trainer._tr_loss.item(),
            "last_logged": self._trainer._globalstep_last_logged,
        }

    def go_to(self, position: PositionState) -> bool:
        self.steps = position["steps"]
        self.epoch = position["epoch"]
        self.steps_in_epoch = position["steps_in_epoch"]
        self.left = position["left"]
        self.epochs_at_begin = position["epochs_at_begin"]
        return not self.is_at_limit

    def load_state_dict(self, state: PositionState) -> None:
        """The next logged loss is then the whole run's, which a callback may act on."""
        trainer = self._trainer
        trainer._tr_loss.fill_(state["unlogged_loss"])
        trainer._globalstep_last_logged = state["last_logged"]
        trainer._total_loss_scalar = -state["unlogged_loss"]  # `train_loss` is the mean of this call's steps alone
