"""Where a hand-written loop stands. A resume begins inside a pass, before an epoch or at a step of `steps`."""

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any

from lightning_det.core.entry import Snapshot
from lightning_det.core.host import Position
from lightning_det.ledger.record import When
from lightning_det.state.stateful import Point


class Phase(Enum):
    """The values enter the keys of validations."""

    BEFORE_TRAINING = "before training"
    EPOCH_START = "on_train_epoch_start"  # the script's code before an epoch's first pass
    BETWEEN_BATCHES = "between batches"
    STEP = "step"  # the inner loop's body
    EPOCH_END = "on_train_epoch_end"  # the script's code after a pass
    BETWEEN_EPOCHS = "between epochs"


@dataclass
class Counts:
    step: int = 0
    epoch: int = 0
    all_passes: int = 0
    loose_passes: int = 0  # those outside `epochs`, which are numbered as epochs of their own
    passes_in_epoch: int = 0
    batches_in_pass: int = 0
    is_in_epoch: bool = False
    is_in_pass: bool = False
    is_at_top: bool = False  # of a step of `steps`, which has not trained yet
    # False once the run's first step has ended without training. Then no save can be told to be at a step's top.
    trains_in_each_step: bool = True


class LoopPosition(Position):
    def __init__(self) -> None:
        self.phase = Phase.BEFORE_TRAINING
        self.counts = Counts()
        self.stopped_at: Counts | None = None  # inside the pass, where the script has left both loops with `break`
        self.steps_outside_passes = 0  # in this process

    @property
    def step(self) -> int:
        return self.counts.step

    @property
    def epoch(self) -> int:
        return self.counts.epoch

    @property
    def epoch_of_pass(self) -> int:
        counts = self.counts
        return counts.epoch if counts.is_in_epoch or not counts.is_in_pass else counts.loose_passes - 1

    @property
    def batch_begun(self) -> bool:
        return self.phase is Phase.STEP

    @property
    def batches(self) -> int:
        return self.counts.step + self.batch_begun

    def when(self, batch: int, moment: int) -> When:
        counts = self.counts
        return When(batch, moment, counts.step, self.epoch_of_pass, counts.batches_in_pass + self.batch_begun - 1)

    def place(self) -> list[int]:
        counts = self.counts
        if counts.is_in_pass:
            return [counts.all_passes, 0, counts.batches_in_pass]
        return [counts.all_passes, 1, self.steps_outside_passes]

    def begin_epoch(self) -> None:
        self.counts = replace(self.counts, is_in_epoch=True, passes_in_epoch=0, is_at_top=False)
        self.stopped_at = None
        self.phase = Phase.EPOCH_START

    def begin_pass(self) -> None:
        counts = self.counts
        self.stopped_at = None
        self.counts = replace(
            counts,
            all_passes=counts.all_passes + 1,
            loose_passes=counts.loose_passes + (not counts.is_in_epoch),
            passes_in_epoch=counts.passes_in_epoch + counts.is_in_epoch,
            batches_in_pass=0,
            is_in_pass=True,
            is_at_top=False,
        )
        self.phase = Phase.BETWEEN_BATCHES

    def begin_steps(self) -> None:
        """They make no pass. Their records and validations go by the step's number, wherever this process began."""
        self.stopped_at = None
        self.counts.batches_in_pass = self.counts.step
        self.phase = Phase.BETWEEN_BATCHES

    def begin_step(self) -> None:
        self.counts.is_at_top = self.counts.trains_in_each_step and not self.counts.is_in_pass
        self.phase = Phase.STEP

    def skip_pass(self) -> None:
        self.counts.passes_in_epoch += self.counts.is_in_epoch

    def end_step(self, *, is_counted: bool = True) -> None:
        self.counts.step += is_counted
        self.counts.batches_in_pass += is_counted
        self.counts.is_at_top &= not is_counted
        self.steps_outside_passes += not self.counts.is_in_pass
        self.phase = Phase.BETWEEN_BATCHES

    def end_pass(self) -> None:
        self.counts = replace(self.counts, batches_in_pass=0, is_in_pass=False)
        self.phase = Phase.EPOCH_END if self.counts.is_in_epoch else Phase.BETWEEN_EPOCHS

    def end_epoch(self, *, is_counted: bool = True) -> None:
        self.counts = _outside_epoch(self.counts, is_counted)
        self.phase = Phase.BETWEEN_EPOCHS

    def to_resume_at(self) -> Counts:
        """A save in the body counts its step as done, unless at its top. One after the inner loop counts its epoch."""
        counts = self.counts
        phase = self.phase
        if phase is Phase.STEP and not counts.is_at_top:
            return replace(counts, step=counts.step + 1, batches_in_pass=counts.batches_in_pass + 1)
        return self.stopped_at or (_outside_epoch(counts, True) if phase is Phase.EPOCH_END else counts)

    def present(self) -> Point:
        return Point(repeats_batch=self.batch_begun and self.counts.is_at_top)

    def is_in_pass(self) -> bool:
        return self.to_resume_at().is_in_pass

    def state_at(self, point: Point) -> dict[str, Any]:
        return asdict(self.to_resume_at())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counts(**state)
        if self.counts.is_in_pass:
            self.phase = Phase.BETWEEN_BATCHES
        else:
            self.end_epoch(is_counted=False)

    def go_to(self, position: dict[str, Any]) -> bool:
        """Only as far as the epoch's start, since the script's code before the pass has yet to run."""
        self.counts = replace(_outside_epoch(Counts(**position), False), batches_in_pass=0, is_in_pass=False)
        return True

    def rescale(self, saved: Snapshot, ratio: float) -> Snapshot:
        done = round(saved["position"]["batches_in_pass"] * ratio)
        inside = {"position": {"pulled": done, "cursors": []}, "wrapper": None}
        data = {number: own | inside if "pulled" in own["position"] else own for number, own in saved["data"].items()}
        return saved | Snapshot(position=saved["position"] | {"batches_in_pass": done}, data=data)


def _outside_epoch(counts: Counts, is_counted: bool) -> Counts:
    return replace(counts, epoch=counts.epoch + is_counted, passes_in_epoch=0, is_in_epoch=False)
