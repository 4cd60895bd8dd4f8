"""Tells a reading of one of this process's clocks from other numbers. A reading means nothing in another process."""

import os
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

CLOCKS: dict[str, Callable[[], Any]] = {
    "time": time.time,
    "time_ns": time.time_ns,
    "perf_counter": time.perf_counter,
    "monotonic": time.monotonic,
    "process_time": time.process_time,
    "perf_counter_ns": time.perf_counter_ns,
    "monotonic_ns": time.monotonic_ns,
    "datetime": datetime.now,
    "datetime_utc": lambda: datetime.now(timezone.utc),
}
_SINCE_BOOT_OR_START = ("perf_counter", "monotonic", "process_time", "perf_counter_ns", "monotonic_ns")
_AT_IMPORT = {name: read() for name, read in CLOCKS.items()}
# A seeded collator of transformers makes its generator anew where this attribute is not the id of its process.
PROCESS_GUARD = "_generator_pid"
READINGS = CLOCKS | {PROCESS_GUARD: os.getpid}


def clock_of(value: Any) -> str | None:
    """The name of a clock that has shown this value since the package was imported, or None."""
    for name, earliest in _AT_IMPORT.items():
        if type(value) is not type(earliest) or getattr(value, "tzinfo", None) != getattr(earliest, "tzinfo", None):
            continue
        if earliest <= value <= CLOCKS[name]() and (name not in _SINCE_BOOT_OR_START or _counts_nanoseconds(value)):
            return name
    return None


def _counts_nanoseconds(seconds: float) -> bool:
    """A small reading could also be a sum of losses or a count of tokens. Only its last digits tell them apart."""
    if isinstance(seconds, int):
        return seconds % 256 != 0 and seconds % 1000 != 0
    return round(seconds, 9) == seconds and round(seconds, 6) != seconds and seconds * 2**24 % 1 != 0
