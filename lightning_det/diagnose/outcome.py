"""How a command ends."""

from collections.abc import Iterable
from typing import Any

# What `--json` prints, and what the text is written from. It always has a "verdict".
Outcome = dict[str, Any]

EXIT_CODES = {"same": 0, "different": 1, "unknown": 2}


class CannotTellError(Exception):
    """Names the cause and the way out. `output` is what a script printed before it failed."""

    def __init__(self, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.output = output


def overall(verdicts: Iterable[str]) -> str:
    """One difference settles it, while "same" needs all."""
    return max(verdicts, key=("same", "unknown", "different").index)
