"""The version of this package's own arithmetic. A run keeps the one that it began with."""

from collections.abc import Callable

LATEST_ARITHMETIC = 2

_in_force = [LATEST_ARITHMETIC]
# Called after each change, by whoever keeps something that was made for one version.
observers: list[Callable[[], None]] = []


def arithmetic_in_force() -> int:
    return _in_force[0]


def select_arithmetic(version: int) -> None:
    """For the whole process, from the next operator on."""
    if version != _in_force[0]:
        _in_force[0] = version
        for observer in observers:
            observer()
