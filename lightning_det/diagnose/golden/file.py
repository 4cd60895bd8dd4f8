"""The golden file: JSON with one line for each step and each place."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_det.diagnose.golden.baseline import Baseline, BaselineStep, Gauge, Place, Total
from lightning_det.diagnose.golden.trial import NAMED_PHASES
from lightning_det.diagnose.outcome import CannotTellError

FORMAT = "lightning-det golden"
VERSION = 1
_RECORD_ANEW = "Restore it, or record it anew with --update."


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(contents: dict[str, Any]) -> str:
    """Of the values and not of the text, so that line ends and an editor's formatting do not matter."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def text_of(baseline: Baseline) -> str:
    contents: dict[str, Any] = {"format": FORMAT, "version": VERSION} | asdict(baseline)
    contents |= contents.pop("places")
    contents["checksum"] = _checksum(contents)
    lines = []
    for key, value in contents.items():
        is_table = isinstance(value, list) and value
        text = "[\n" + ",\n".join(map(_compact, value)) + "\n]" if is_table else _compact(value)
        lines.append(f'"{key}":{text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def check_target(path: Path) -> None:
    """Called before the script runs. A slip such as `golden train.py --update` must not cost the user a file."""
    if path.is_dir():
        raise CannotTellError(f"{path} is a folder. Name a file, such as {path / 'train.golden'}.")
    if path.exists() and (start := _bytes_of(path)[:200].replace(b"\0", b"")) and FORMAT.encode() not in start:
        raise CannotTellError(f"{path} is no golden file, and was left as it is. Delete it, or name another file.")


def write(path: Path, baseline: Baseline) -> None:
    target = path.resolve()
    draft = target.with_name(f"{target.name}.{os.getpid()}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(text_of(baseline).encode())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CannotTellError(f"cannot write {path}: {error.strerror}.") from error


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise CannotTellError(f"{path} does not exist. Record it with --update.") from error
    except OSError as error:
        raise CannotTellError(f"cannot read {path}: {error.strerror}.") from error


def read(path: Path) -> Baseline:
    try:
        contents = json.loads(_bytes_of(path))  # which takes a byte-order mark too
        if contents["format"] == FORMAT and contents["version"] != VERSION:
            raise CannotTellError(
                f"{path} is of version {contents['version']}, and this release reads version {VERSION}. "
                "Use the release that wrote it, or record it anew with --update."
            )
        if contents.pop("checksum") != _checksum(contents):
            raise CannotTellError(f"{path} is damaged: it does not match its checksum. {_RECORD_ANEW}")
        return _baseline(contents)
    except (ValueError, LookupError, TypeError) as error:
        raise CannotTellError(f"{path} is damaged, or is no golden file. {_RECORD_ANEW}") from error


def _baseline(contents: dict[str, Any]) -> Baseline:
    steps = []
    for step in contents["steps"]:
        totals = {phase: Total(*_with_gauge(row)) for phase, row in step["totals"].items()}
        steps.append(BaselineStep(**step | {"totals": totals}))
    places = {phase: [Place(*_with_gauge(row)) for row in contents[phase]] for phase in NAMED_PHASES}
    return Baseline(contents["steps_asked"], contents["epsilon"], contents["environment"], steps, places)


def _with_gauge(row: list[Any]) -> list[Any]:
    return [*row[:-1], row[-1] and Gauge(*row[-1])]
