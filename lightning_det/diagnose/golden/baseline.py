"""What a golden file keeps of a run, with how far its twins lay from it."""

import base64
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_det.diagnose.golden.sketch import Sketch, distance
from lightning_det.diagnose.golden.trial import NAMED_PHASES, Step, Trial

_KEPT_SUMS = 8
# Fewer values than this could be worked out from their sums, so a sample or an output of that size keeps none.
_FEWEST_VALUES = 64
# The sums are kept as whole multiples of this part of the near twin's distance.
_RESOLUTION = 1 / 16
# A twin may lie near by chance in a loss, which is one number, or in a few signs of an update. So the steps on either
# side count too.
_STEPS_AROUND = {"loss": 2, "optimizer": 2}
TAG_LENGTH = 2
_NO_TAG = "." * TAG_LENGTH


class Gauge(NamedTuple):
    """Measures how far a tensor is from the recorded one. `near` and `far` are the twins' distances."""

    norm: float
    near: float
    far: float
    sums: str  # whole numbers of equal width, in base64

    def distance_to(self, sketch: Sketch) -> float:
        return distance([units * self.near * _RESOLUTION for units in _unpacked(self.sums)], sketch.sums)


def _packed(numbers: list[int]) -> str:
    width = max(number.bit_length() for number in numbers) // 8 + 1
    return base64.b64encode(b"".join(number.to_bytes(width, "little", signed=True) for number in numbers)).decode()


def _unpacked(text: str) -> list[int]:
    data = base64.b64decode(text)
    width = len(data) // _KEPT_SUMS
    return [int.from_bytes(data[at : at + width], "little", signed=True) for at in range(0, len(data), width)]


class Total(NamedTuple):
    digest: str
    size: int
    gauge: Gauge | None


class Place(NamedTuple):
    """A module's output, or one gradient, update or buffer. It has a short digest for each step, and one gauge."""

    name: str
    size: int
    tags: str
    gauged_step: int
    gauge: Gauge | None


@dataclass
class BaselineStep:
    exact: dict[str, str]
    settings: dict[str, float]
    # The exact values and the settings that were others in the far twin, as when a policy chooses its data.
    follow_weights: list[str]
    totals: dict[str, Total]


@dataclass
class Baseline:
    steps_asked: int
    epsilon: float
    environment: dict[str, Any]
    steps: list[BaselineStep]
    places: dict[str, list[Place]]  # by phase


def hexadecimal(digest: int) -> str:
    return f"{digest:016x}"


def tags_of(trial: Trial, phase: str) -> dict[str, str]:
    """Each place's tags, in the order in which the places first ran."""
    names = dict.fromkeys(name for step in trial.steps for name in step.places[phase])
    return {name: "".join(_tag(step.at(phase, name)) for step in trial.steps) for name in names}


def _tag(sketch: Sketch | None) -> str:
    return base64.b64encode(sketch.digest.to_bytes(8, "little")).decode()[:TAG_LENGTH] if sketch else _NO_TAG


def first_sketch(trial: Trial, phase: str, name: str) -> Sketch:
    return next(filter(None, (step.at(phase, name) for step in trial.steps)))


def baseline_of(trial: Trial, near: Trial, far: Trial, steps_asked: int) -> Baseline:
    """`near` began with its weights moved by one ulp, and `far` by more."""
    runs = [[*run.steps, *[Step(0)] * (len(trial.steps) - len(run.steps))] for run in (trial, near, far)]
    steps = [_step(index, *runs) for index in range(len(trial.steps))]
    places = {
        phase: [_place(phase, name, tags, trial, *runs[1:]) for name, tags in tags_of(trial, phase).items()]
        for phase in NAMED_PHASES
    }
    return Baseline(steps_asked, trial.epsilon, trial.environment, steps, places)


def _step(index: int, own: list[Step], near: list[Step], far: list[Step]) -> BaselineStep:
    step = own[index]
    totals = {}
    for phase, sketch in step.totals.items():
        reach = _STEPS_AROUND.get(phase, 0)
        around = [at for at in range(len(own)) if abs(at - index) <= reach and phase in own[at].totals]
        apart = [max(_apart(own[at].totals[phase], run[at].totals.get(phase)) for at in around) for run in (near, far)]
        totals[phase] = Total(hexadecimal(sketch.digest), sketch.size, _gauge(phase, sketch, *apart))
    of_twin = far[index].exact | far[index].settings
    follow_weights = [name for name, value in (step.exact | step.settings).items() if of_twin.get(name) != value]
    exact = {phase: hexadecimal(digest) for phase, digest in step.exact.items()}
    return BaselineStep(exact, step.settings, follow_weights, totals)


def _place(phase: str, name: str, tags: str, trial: Trial, near: list[Step], far: list[Step]) -> Place:
    """The gauge is of the first step in which the place is not zero, as an update is at the start of a warm-up."""
    size = first_sketch(trial, phase, name).size
    for index, step in enumerate(trial.steps):
        if (sketch := step.at(phase, name)) and sketch.sums and sketch.norm:
            apart = [_apart(sketch, run[index].at(phase, name)) for run in (near, far)]
            return Place(name, size, tags, index, _gauge(phase, sketch, *apart))
    return Place(name, size, tags, 0, None)


def _apart(sketch: Sketch, of_twin: Sketch | None) -> float:
    return distance(sketch.sums, of_twin.sums) if of_twin else sketch.norm


def _gauge(phase: str, sketch: Sketch, near: float, far: float) -> Gauge | None:
    if phase in ("data", "forward") and sketch.size < _FEWEST_VALUES:
        return None
    if phase in ("weights", "optimizer", "data"):  # from equal inputs, these differ only by their own last places
        near = 0.0
    if phase == "weights":
        far = 0.0
    near = max(near, sketch.ulp, math.ulp(sketch.norm))
    norm, near, far = (float(f"{value:.2g}") for value in (sketch.norm, near, max(near, far)))
    unit = near * _RESOLUTION
    if not math.isfinite(norm + far):
        return None
    return Gauge(norm, near, far, _packed([round(value / unit) if unit else 0 for value in sketch.sums[:_KEPT_SUMS]]))
