"""How a command ends."""

from collections.abc import Iterable
from typing import Any

# What `--json` prints, and what the text is written from. It always has a "verdict".
Outcome = dict[str, Any]

EXIT_CODES = {"same": 0, "different": 1, "unknown": 2}
# `git bisect run` skips a commit at this status, and takes 2 for a bad one.
_SKIP = 125
# What any outcome of `replay` has.
NO_STEP: Outcome = {"checkpoint": None, "verified_steps": 0, "samples": None, "loss": None, "non_finite": None}


class CannotTellError(Exception):
    """Names the cause and the way out. `output` is what a script printed before it failed."""

    def __init__(self, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.output = output

    @property
    def in_brief(self) -> str:
        last = (self.output or "").strip().rpartition("\n")[2]
        return str(self) + (f" Its last output was: {last}" if last else "")


def exit_code_of_golden(verdict: str, *, allows_rounding: bool) -> int:
    return (EXIT_CODES | {"rounding": 0 if allows_rounding else 1, "unknown": _SKIP})[verdict]


def overall(verdicts: Iterable[str]) -> str:
    """One difference settles it, while "same" needs all."""
    return max(verdicts, key=("same", "unknown", "different").index)
