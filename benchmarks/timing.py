"""Timing of contenders that take turns in one run, so that drift in clocks and load falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Timing(NamedTuple):
    """Seconds a call: the median and the quartiles around it."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e-4 else (1e6, "us")
        return f"{self.median * scale:.3f} {unit} ({self.low * scale:.3f} to {self.high * scale:.3f})"


def alternate(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 21,
    calls: int = 1,
    synchronize: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Time ``calls`` calls of each contender in each round, after one round to warm up.

    ``synchronize`` runs before the clock starts and before it stops; pass ``torch.cuda.synchronize`` for GPU work.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names if turn % 2 else reversed(names):
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            synchronize()
            samples[name].append((time.perf_counter() - start) / calls)
    timings = {}
    for name, seconds in samples.items():
        low, median, high = statistics.quantiles(seconds[1:], n=4)
        timings[name] = Timing(median, low, high)
    return timings
