"""Timing of contenders that take turns in one run, so that drift in clocks and load falls on all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from scipy import stats

OURS = "lightning_det"

Mode = Callable[[], AbstractContextManager[object]]


class Timing(NamedTuple):
    """Seconds: the median, the quartiles around it, and the time of each round."""

    low: float
    median: float
    high: float
    rounds: list[float]

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e-4 else (1e6, "us")
        return f"{self.median * scale:.3f} {unit} ({self.low * scale:.3f} to {self.high * scale:.3f})"


class Ratio(NamedTuple):
    value: float
    # Its 95% confidence interval reaches this far to each side, in natural logarithms.
    margin: float

    @property
    def low(self) -> float:
        return self.value * math.exp(-self.margin)

    @property
    def high(self) -> float:
        return self.value * math.exp(self.margin)

    def __str__(self) -> str:
        return f"{self.value:.3f}x ({self.low:.3f} to {self.high:.3f})"


def ratio_of(seconds: Sequence[float], yardstick: Sequence[float]) -> Ratio:
    """The geometric mean of each round's ratio. A median would miss a cost that only some rounds pay."""
    logarithms = [math.log(taken / other) for taken, other in zip(seconds, yardstick, strict=True)]
    error = statistics.stdev(logarithms) / math.sqrt(len(logarithms))
    return Ratio(math.exp(statistics.mean(logarithms)), error * float(stats.t.ppf(0.975, len(logarithms) - 1)))


def mean_ratio(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean of ratios that were measured apart."""
    margin = math.hypot(*(ratio.margin for ratio in ratios)) / len(ratios)
    return Ratio(statistics.geometric_mean(ratio.value for ratio in ratios), margin)


def take_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing]:
    """Each measure returns seconds. A first round warms up, and every other round goes in reverse."""
    names = list(measures)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names if turn % 2 else reversed(names):
            samples[name].append(measures[name]())
    timed = {name: seconds[1:] for name, seconds in samples.items()}
    return {
        name: Timing(*statistics.quantiles(seconds, method="inclusive"), seconds) for name, seconds in timed.items()
    }


def seconds_a_call(workload: Callable[[], object], calls: int = 1, synchronize: Callable[[], object] = bool) -> float:
    """Pass ``torch.cuda.synchronize`` for GPU work."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        workload()
    synchronize()
    return (time.perf_counter() - start) / calls


def seconds_under(mode: Mode, workload: Callable[[], object], calls: int, synchronize: Callable[[], object]) -> float:
    """Changing the mode is not timed, and neither is the first call after it."""
    with mode():
        workload()
        return seconds_a_call(workload, calls, synchronize)


def alternate(
    workloads: Mapping[str, Callable[[], object]], calls: int = 1, synchronize: Callable[[], object] = bool
) -> dict[str, Timing]:
    return take_turns({name: partial(seconds_a_call, work, calls, synchronize) for name, work in workloads.items()}, 21)


def judged(value: float, most: float) -> str:
    return f"at most {most:.4g}: {'met' if value <= most else 'MISSED'}"


def report(title: str, timings: Mapping[str, Timing], most: float | None = None) -> None:
    """Print each contender's time, also as a multiple of the first one's. ``most`` is the target for ours."""
    print(title)
    yardstick = next(iter(timings.values()))
    for name, timing in timings.items():
        cost = ratio_of(timing.rounds, yardstick.rounds)
        verdict = f"  {judged(cost.value, most)}" if most and name == OURS else ""
        print(f"  {name:<34}{timing!s:<36}{'' if timing is yardstick else cost}{verdict}", flush=True)
