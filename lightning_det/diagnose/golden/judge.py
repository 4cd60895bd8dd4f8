"""Compares a run with a golden file, and tells rounding from a real change."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_det.diagnose.golden.baseline import TAG_LENGTH, Baseline, Gauge, hexadecimal, tags_of
from lightning_det.diagnose.golden.matching import matched
from lightning_det.diagnose.golden.sketch import Sketch
from lightning_det.diagnose.golden.trial import NAMED_PHASES, PHASES, Trial

# Rounding reaches up to so many times a twin's distance. `benchmarks/golden/` has the changes that set them.
# Operators on short floats sum in float32 and round once, while in float32 each order of a sum has errors of its own.
FACTOR = 16.0
FACTOR_OF_SHORT_FLOATS = 3.0
_FLOAT32_EPSILON = 2**-23
# The phases that are continuous in the weights. Rounding there can flip a ReLU or a maximum, and so move a gradient.
_CONTINUOUS = ("data", "forward", "weights", "loss")
# A loop need not record its loss, and shows no gradients while its rate is 0. The update tells if either matters.
_NOT_ALWAYS_SHOWN = ("loss", "backward")


@dataclass(frozen=True)
class Difference:
    """A place whose bits differ. `relative` and `twin` are distances over the norm, and None without a gauge."""

    step: int  # counted from the start of the recording
    phase: str
    name: str | None  # None for a whole phase
    relative: float | None = None
    twin: float | None = None
    excess: float = 0.0  # the distance over the twin's


@dataclass
class Judgement:
    differences: list[Difference]  # in the order of execution
    factor: float
    unmatched: list[str]  # the outputs that only one side has

    @property
    def beyond_rounding(self) -> Difference | None:
        return next((found for found in self.differences if found.excess > self.factor), None)

    @property
    def verdict(self) -> str:
        return "different" if self.beyond_rounding else "rounding" if self.differences else "same"


def is_short(epsilon: float) -> bool:
    return epsilon > _FLOAT32_EPSILON


def judge(baseline: Baseline, trial: Trial) -> Judgement:
    return _Judge(baseline, trial).judgement()


class _Judge:
    def __init__(self, baseline: Baseline, trial: Trial) -> None:
        self._baseline = baseline
        self._trial = trial
        self._factor = FACTOR_OF_SHORT_FLOATS if is_short(baseline.epsilon) else FACTOR
        self._places = {phase: matched(baseline.places[phase], trial, phase, self._factor) for phase in NAMED_PHASES}
        self._tags = {phase: tags_of(trial, phase) for phase in NAMED_PHASES}
        self._differences: list[Difference] = []
        # Where the bits first part, rounding is like the near twin's. After that it grows chaotically, like the far's.
        self._has_grown = False

    def judgement(self) -> Judgement:
        common = min(len(self._baseline.steps), len(self._trial.steps))
        for index in range(common):
            for phase in PHASES:
                if phase == PHASES[0] or phase not in _CONTINUOUS:
                    self._has_grown = bool(self._differences)
                self._differences += [*self._of_inputs(index, phase), *self._of_tensors(index, phase)]
        if len(self._baseline.steps) != len(self._trial.steps):
            self._differences.append(Difference(common, "length", None, excess=math.inf))
        return Judgement(self._differences, self._factor, self._unmatched("forward"))

    def _unmatched(self, phase: str) -> list[str]:
        places = self._places[phase]
        kept = {place.name for place in places.values()}
        removed = [place.name for place in self._baseline.places[phase] if place.name not in kept]
        return removed + [name for name in self._tags[phase] if name not in places]

    def _of_inputs(self, index: int, phase: str) -> Iterator[Difference]:
        """Rounding changes no label, draw or setting, unless it follows the weights."""
        old = self._baseline.steps[index]
        new = self._trial.steps[index]
        excused = old.follow_weights if self._differences else []
        if phase in old.exact and old.exact[phase] != hexadecimal(new.exact[phase]):
            yield Difference(index, phase, None, excess=0.0 if phase in excused else math.inf)
        # A setting that only one side has may be new in PyTorch. If it matters, the update shows it.
        for name, value in new.settings.items() if phase == "settings" else ():
            if (recorded := old.settings.get(name, value)) != value:
                relative = abs(value - recorded) / max(abs(value), abs(recorded))
                excess = 0.0 if name in excused else relative / _FLOAT32_EPSILON
                yield Difference(index, phase, name, relative, None, excess)

    def _of_tensors(self, index: int, phase: str) -> Iterator[Difference]:
        is_in_both = phase in self._baseline.steps[index].totals and phase in self._trial.steps[index].totals
        if phase in _NOT_ALWAYS_SHOWN and not is_in_both:
            return
        total = self._of_total(index, phase)
        tag = slice(index * TAG_LENGTH, (index + 1) * TAG_LENGTH)
        for name, place in self._places.get(phase, {}).items():
            if place.tags[tag] != self._tags[phase][name][tag]:
                gauge = place.gauge if place.gauged_step == index else None
                found = self._measured(Difference(index, phase, name), gauge, self._trial.steps[index].at(phase, name))
                # Adam's first update is a sign. In a small tensor, rounding may flip one where the twin flips none.
                is_erratic = phase == "optimizer" and self._has_grown
                yield replace(found, excess=min(found.excess, total.excess)) if is_erratic and total else found
        if total:
            # A gradient or a buffer that only one side has, as when a layer is frozen, shows in the total alone.
            unmatched = self._unmatched(phase) if phase in NAMED_PHASES else []
            yield replace(total, name=unmatched[0]) if unmatched else total

    def _of_total(self, index: int, phase: str) -> Difference | None:
        old = self._baseline.steps[index].totals.get(phase)
        new = self._trial.steps[index].totals.get(phase)
        if (old and old.digest) == (new and hexadecimal(new.digest)):
            return None
        if old and new and old.gauge:
            return self._measured(Difference(index, phase, None), old.gauge, new)
        is_judged_by_effects = phase == "data" and old and new  # a batch that is too small for a gauge
        return Difference(index, phase, None, excess=0.0 if is_judged_by_effects else math.inf)

    def _measured(self, at: Difference, gauge: Gauge | None, sketch: Sketch | None) -> Difference:
        if not gauge or not sketch:
            return at
        distance = gauge.distance_to(sketch)
        twin = gauge.far if self._has_grown else gauge.near
        scale = gauge.norm or sketch.norm or 1.0
        return Difference(at.step, at.phase, at.name, distance / scale, twin / scale, distance / twin)
