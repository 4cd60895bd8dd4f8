"""Lists and counts in a sentence."""

from collections.abc import Sequence

_NAMED = 5


def some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def kinds_named(kinds: dict[str, list[str]]) -> str:
    return "; ".join(kind if names in ([], [kind]) else f"{kind} ({some(names)})" for kind, names in kinds.items())
