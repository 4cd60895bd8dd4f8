"""Runs the user's command once for each job, and collects what it recorded."""

import fcntl
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from _lightning_det_entry import JOB_VARIABLE, callbacks
from lightning_det.diagnose.job import NOT_FOR_LOOPS, Files, Job
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.runs.keyboard import Relay
from lightning_det.diagnose.runs.processes import end_processes
from lightning_det.diagnose.runs.recording import Recording
from lightning_det.diagnose.screen import Screen
from lightning_det.mode import CUBLAS, REPEATABLE_WORKSPACES

HASH_SEED = "PYTHONHASHSEED"
_SHOWN_BYTES = 2**17
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_LINES = 10

# Python imports this at its start. It then makes way for the one that it hides, if there is one.
_SITECUSTOMIZE = """\
import sys

try:
    from lightning_det.diagnose.inside.arrival import arrive
except ImportError:  # the Python of a wrapper. One that trains fails at the entry point.
    pass
else:
    arrive()
sys.path.remove({folder!r})
this = sys.modules.pop(__name__)
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = this
finally:
    sys.path.append({folder!r})
"""


@contextmanager
def script_for(
    command: Sequence[str], screen: Screen, usage: str, debugger: Screen | None = None
) -> Iterator["Script"]:
    """`usage` is what the user would write between `lightning-det` and the command."""
    example = f"lightning-det {usage} -- python train.py"
    if not command:
        raise CannotTellError(f"there is no command to run. Give one, as in {example}")
    with tempfile.TemporaryDirectory(prefix="lightning-det-") as folder:
        yield Script(command, Path(os.path.realpath(folder)), screen, example, debugger)


class Script:
    def __init__(
        self, command: Sequence[str], folder: Path, screen: Screen, example: str, debugger: Screen | None
    ) -> None:
        self._command, self.folder, self._screen = list(command), folder, screen
        self._example, self._debugger = example, debugger
        self._python_path = os.pathsep.join(filter(None, [_prepare_site(folder), os.environ.get("PYTHONPATH")]))
        self.runs = 0

    @property
    def latest(self) -> Files:
        return Files(str(self.folder / f"run{self.runs}"))

    def run(self, purpose: str, job: Job, hash_seed: str | None = None) -> Recording:
        """Without a `hash_seed`, the run has a new one as any process would, unless the user has fixed it."""
        self.runs += 1
        job = replace(job, folder=str(self.latest.folder))
        files = job.files
        files.folder.mkdir()
        job.write()
        if not job.resumes:
            shutil.rmtree(files.scripts_checkpoints, ignore_errors=True)
        fixed = os.environ.get(HASH_SEED, "")
        hash_seed = hash_seed or (fixed if fixed.isdecimal() else str(1 + secrets.randbelow(2**32 - 1)))
        relay = Relay(files, self._debugger) if self._debugger and job.replay and job.replay.debug else None
        with files.job.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = self._start(files, hash_seed)
            try:
                notes = self._wait(f"Run {self.runs}: {purpose}", process, files, relay)
            finally:
                end_processes(process.pid, str(files.job))
                process.wait()
        if files.refusal.exists():
            raise CannotTellError(json.loads(files.refusal.read_text()))
        if not notes:
            raise CannotTellError(self._failure(process.returncode, files), _tail(files.output))
        return Recording(job, hash_seed, notes, _tail(files.output))

    def _start(self, files: Files, hash_seed: str) -> subprocess.Popen[bytes]:
        variables = {
            CUBLAS: REPEATABLE_WORKSPACES[0],  # the script may use CUDA before the command has joined it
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
                    f"{self._example}"
                ) from error

    def _wait(
        self, title: str, process: subprocess.Popen[bytes], files: Files, relay: Relay | None
    ) -> list[dict[str, Any]] | None:
        console = self._screen.console
        if not console.is_terminal:
            self._screen.line(title)
        columns = TextColumn(title), BarColumn(), TextColumn("{task.fields[state]}"), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task, said = progress.add_task(title, total=None, state="starting"), time.monotonic()
            while True:
                notes = _notes(files)
                is_over = notes or process.poll() is not None or files.refusal.exists()
                if relay and relay.is_due:
                    if progress.live.is_started:
                        progress.stop()
                    relay.pass_on()
                elif files.progress.exists():
                    done, total, state = json.loads(files.progress.read_text())
                    progress.update(task, completed=done, total=total, state=state)
                    if not console.is_terminal and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                        said = time.monotonic()
                        self._screen.line(f"  {state}")
                if is_over:
                    return notes
                time.sleep(_POLL_SECONDS)

    def _failure(self, status: int, files: Files) -> str:
        if status:
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            at = f", at {json.loads(files.progress.read_text())[2]}" if files.progress.exists() else ""
            return f"the script {how} in run {self.runs}{at}. Fix what its output shows, and run the command again."
        if files.progress.exists():
            return f"the script left trainer.fit before its steps were done, in run {self.runs}."
        return f"the script ended without training in trainer.fit. {NOT_FOR_LOOPS}"


def _prepare_site(folder: Path) -> str:
    """In a Python without this package's metadata, the script would train to its end and write all its files."""
    metadata = folder / "site" / "lightning_det_check-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning-det-check\nVersion: 0\n")
    groups = (f"[{namespace}.callbacks_factory]\n" for namespace in ("lightning.pytorch", "pytorch_lightning"))
    entry = f"lightning_det = {callbacks.__module__}:{callbacks.__name__}\n"
    (metadata / "entry_points.txt").write_text("".join(group + entry for group in groups))
    (metadata.parent / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=str(metadata.parent)))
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
