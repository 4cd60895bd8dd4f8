"""The version of this package's own arithmetic. A run keeps the one that it began with."""

LATEST_ARITHMETIC = 2

_in_force = [LATEST_ARITHMETIC]


def arithmetic_in_force() -> int:
    return _in_force[0]


def select_arithmetic(version: int) -> None:
    """For the whole process, from the next operator on."""
    _in_force[0] = version
