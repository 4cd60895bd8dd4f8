"""Timing of contenders that take turns in one run, so that drift in clocks and load falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

OURS = "lightning_det"

Mode = Callable[[], AbstractContextManager[object]]


class Timing(NamedTuple):
    """Seconds: the median and the quartiles around it."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e-4 else (1e6, "us")
        return f"{self.median * scale:.3f} {unit} ({self.low * scale:.3f} to {self.high * scale:.3f})"


def take_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing]:
    """Each measure returns seconds. A first round warms up, and every other round goes in reverse."""
    names = list(measures)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names if turn % 2 else reversed(names):
            samples[name].append(measures[name]())
    return {name: Timing(*statistics.quantiles(seconds[1:], method="inclusive")) for name, seconds in samples.items()}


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
    yardstick = next(iter(timings.values())).median
    for name, timing in timings.items():
        cost = timing.median / yardstick
        verdict = f"  {judged(cost, most)}" if most and name == OURS else ""
        print(f"  {name:<34}{timing!s:<36}{cost:.3f}x{verdict}", flush=True)
