"""Runs the user's command once for each job, and collects what it recorded."""

import fcntl
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from _lightning_det_entry import JOB_VARIABLE, callbacks
from lightning_det.diagnose.job import Files, Job
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.runs.processes import end_processes
from lightning_det.diagnose.runs.recording import Recording
from lightning_det.diagnose.screen import Screen
from lightning_det.mode import CUBLAS, REPEATABLE_WORKSPACES

HASH_SEED = "PYTHONHASHSEED"
_SHOWN_BYTES = 2**17
_POLL_SECONDS = 0.1


class Script:
    def __init__(self, command: Sequence[str], folder: Path, screen: Screen) -> None:
        self._command, self._folder, self._screen = list(command), folder, screen
        self._python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _declare_entry_point(folder)]))
        self.runs = 0

    def run(self, purpose: str, job: Job, hash_seed: str | None = None) -> Recording:
        """Without a `hash_seed`, the run has a new one as any process would, unless the user has fixed it."""
        self.runs += 1
        job = replace(job, folder=str(self._folder / f"run{self.runs}"))
        files = job.files
        files.folder.mkdir()
        job.write()
        if not job.resumes:
            shutil.rmtree(files.scripts_checkpoints, ignore_errors=True)
        fixed = os.environ.get(HASH_SEED, "")
        hash_seed = hash_seed or (fixed if fixed.isdecimal() else str(1 + secrets.randbelow(2**32 - 1)))
        with files.job.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = self._start(files, hash_seed)
            try:
                notes = self._wait(f"Run {self.runs}: {purpose}", process, files)
            finally:
                end_processes(process.pid, str(files.job))
                process.wait()
        if not notes:
            raise CannotTellError(self._failure(process.returncode, files), _tail(files.output))
        return Recording(job, hash_seed, notes, _tail(files.output))

    def _start(self, files: Files, hash_seed: str) -> subprocess.Popen[bytes]:
        variables = {
            CUBLAS: REPEATABLE_WORKSPACES[0],  # the script may use CUDA before `check` has joined it
            **os.environ,
            JOB_VARIABLE: str(files.job),
            HASH_SEED: hash_seed,
            "PYTHONPATH": self._python_path,
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",
        }
        with files.output.open("ab") as output:
            try:
                return subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise CannotTellError(
                    f"cannot start {shlex.quote(self._command[0])}: {error.strerror}. Give the whole command, as in "
                    "lightning-det check -- python train.py"
                ) from error

    def _wait(self, title: str, process: subprocess.Popen[bytes], files: Files) -> list[dict[str, Any]] | None:
        console = self._screen.console
        if not console.is_terminal:
            self._screen.line(title)
        columns = TextColumn(title), BarColumn(), TextColumn("{task.fields[state]}"), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(title, total=None, state="starting")
            while not (notes := _notes(files)) and process.poll() is None:
                if files.progress.exists():
                    done, total = json.loads(files.progress.read_text())
                    progress.update(task, completed=done, total=total, state=f"batch {done + 1} of {total}")
                time.sleep(_POLL_SECONDS)
        return notes

    def _failure(self, status: int, files: Files) -> str:
        if status:
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            return f"the script {how} in run {self.runs}."
        if files.progress.exists():
            return f"the script left trainer.fit before its steps were done, in run {self.runs}."
        return "the script ended without training in trainer.fit. Give a command that calls it."


def _declare_entry_point(folder: Path) -> str:
    """In a Python without this package's metadata, the script would train to its end and write all its files."""
    metadata = folder / "site" / "lightning_det_check-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning-det-check\nVersion: 0\n")
    groups = (f"[{namespace}.callbacks_factory]\n" for namespace in ("lightning.pytorch", "pytorch_lightning"))
    entry = f"lightning_det = {callbacks.__module__}:{callbacks.__name__}\n"
    (metadata / "entry_points.txt").write_text("".join(group + entry for group in groups))
    return str(metadata.parent)


def _notes(files: Files) -> list[dict[str, Any]] | None:
    """Those of all ranks, once all are there."""
    if not files.notes(0).exists():
        return None
    paths = list(map(files.notes, range(json.loads(files.notes(0).read_text())["ranks"])))
    return [json.loads(path.read_text()) for path in paths] if all(map(Path.exists, paths)) else None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _SHOWN_BYTES, 0))
        return file.read().decode(errors="backslashreplace")
