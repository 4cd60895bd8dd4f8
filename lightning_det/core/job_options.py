"""Where and how often `autoresume` saves. This file imports no torch, as the command line checks its values here."""

import os
import re
from typing import NamedTuple

DEFAULT_INTERVAL = "15m"
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class Interval(NamedTuple):
    """One of the two is 0."""

    steps: int
    seconds: float


def interval_of(given: object) -> Interval:
    text = str(given) if type(given) in (int, str) else ""
    if re.fullmatch(r"[0-9]+", text) and int(text):
        return Interval(int(text), 0)
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?[smh]", text) and float(text[:-1]):
        return Interval(0, float(text[:-1]) * _SECONDS[text[-1]])
    raise ValueError(f"give the interval between saves in steps, as 500, or as a time: 90s, 15m or 2h. Not {given!r}.")


def job_folder(given: object) -> str:
    """As an absolute path, since the script may change its working directory."""
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not path or "://" in path or os.path.isfile(path):
        raise ValueError(f"autoresume needs a folder on a local or mounted file system, not {given!r}.")
    if os.name != "posix":
        raise ValueError("autoresume needs Linux or macOS. On Windows, run the script under WSL.")
    return os.path.abspath(os.path.expanduser(path))
