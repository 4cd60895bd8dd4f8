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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from _lightning_det_entry import JOB_VARIABLE, callbacks
from lightning_det.diagnose.guard import landlock
from lightning_det.diagnose.guard.folders import Folders, folders_for
from lightning_det.diagnose.guard.notices import about_refusals, gap_in_guard, refusals_in
from lightning_det.diagnose.guard.shadow import Shadow
from lightning_det.diagnose.job import Files, Job, publish
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.runs.keyboard import Relay
from lightning_det.diagnose.runs.processes import end_processes
from lightning_det.diagnose.runs.recording import Recording
from lightning_det.diagnose.screen import Screen

HASH_SEED = "PYTHONHASHSEED"
_SHOWN_BYTES = 2**17
_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_LINES = 10

# Python imports this module at its start. It ends by importing any other sitecustomize, which it would hide.
_SITECUSTOMIZE = """\
import sys

try:
    from lightning_det.diagnose.inside.startup import prepare_process
except ImportError:  # a wrapper's Python may lack the package. A Python that trains fails later, when it does.
    pass
else:
    prepare_process()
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
    command: Sequence[str],
    screen: Screen,
    usage: str,
    *,
    allowed: Sequence[str] = (),
    places: Sequence[str] = (),
    debugger: Screen | None = None,
) -> Iterator["Script"]:
    """`usage` is what the user would write between `lightning-det` and the command.

    The script may change the `allowed` folders. `places` are known to be the user's, and so are never taken for caches.
    """
    example = f"lightning-det {usage} -- python train.py"
    if not command:
        raise CannotTellError(f"there is no command to run. Give one, as in {example}")
    with folders_for(command, places, allowed) as folders:
        if gap := gap_in_guard(folders, has_landlock=bool(landlock.version())):
            screen.line(gap, "yellow")
        yield Script(command, folders, screen, example, debugger)


class Script:
    def __init__(
        self, command: Sequence[str], folders: Folders, screen: Screen, example: str, debugger: Screen | None
    ) -> None:
        self._command = list(command)
        self._folders = folders
        self._screen = screen
        self._example = example
        self._debugger = debugger
        self._refusals: set[str] = set()
        self.folder = Path(folders.own[0])
        self._python_path = os.pathsep.join(filter(None, [_prepare_site(self.folder), os.environ.get("PYTHONPATH")]))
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
        publish(files.folders, asdict(self._folders))
        if job.resumes:  # like a pre-empted job, a resume finds the files that the killed run wrote
            shutil.copytree(Files(job.resumes).shadow, files.shadow, symlinks=True, ignore=_pipes_and_sockets)
        else:
            shutil.rmtree(files.scripts_checkpoints, ignore_errors=True)
        shadow = Shadow(str(files.shadow), self._folders)
        for path in job.hidden:
            shadow.hide(shadow.find(path, follow=False)[0])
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
        if files.fault.exists():
            raise CannotTellError(
                f"lightning-det's own probe failed in run {self.runs}, and the script may run well without it: "
                f"{json.loads(files.fault.read_text())}",
                _tail(files.output),
            )
        refusals = refusals_in(files.output) if landlock.version() else []
        if not notes:
            raise CannotTellError(self._failure(process.returncode, job, refusals), _tail(files.output))
        if not self._refusals.issuperset(refusals):
            self._refusals.update(refusals)
            self._screen.line(about_refusals(refusals), "yellow")
        return Recording(job, hash_seed, notes, _tail(files.output))

    def _start(self, files: Files, hash_seed: str) -> subprocess.Popen[bytes]:
        variables = {
            **os.environ,
            **self._folders.variables,
            JOB_VARIABLE: str(files.job),
            HASH_SEED: hash_seed,
            "PYTHONPATH": self._python_path,
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "WANDB_MODE": "disabled",
        }
        with files.output.open("ab") as output:
            start: Callable[[], subprocess.Popen[Any]] = partial(
                subprocess.Popen,
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=variables,
                start_new_session=True,
            )
            try:
                return landlock.confined(start, self._folders.open_in_kernel) if landlock.version() else start()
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
            task = progress.add_task(title, total=None, state="starting")
            said = time.monotonic()
            while True:
                notes = _notes(files)
                is_over = notes or process.poll() is not None or files.refusal.exists() or files.fault.exists()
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

    def _failure(self, status: int, job: Job, refusals: list[str]) -> str:
        files = job.files
        if status:
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            at = f", at {json.loads(files.progress.read_text())[2]}" if files.progress.exists() else ""
            return f"the script {how} in run {self.runs}{at}. {_why_it_failed(job, refusals)}"
        if files.progress.exists():
            return f"the script left its training before its steps were done, in run {self.runs}."
        return "the script ended without training in a Trainer or in a DeterministicLoop."


def _why_it_failed(job: Job, refusals: list[str]) -> str:
    if refusals:
        return f"Its output shows why. {about_refusals(refusals)}"
    if job.trace_from is not None or job.files.tracing.exists():
        return "It runs without the trace of its operators, so the fault is likely the trace's."
    return (
        "Its output shows why. If it runs without this command, look for a file that a C library or another program "
        "opens, which cannot see the script's diverted writes, and name its folder in --allow-writes."
    )


def _pipes_and_sockets(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name).is_fifo() or Path(folder, name).is_socket()]


def _prepare_site(folder: Path) -> str:
    """Makes a folder for PYTHONPATH with the sitecustomize module and the callback entry point.

    The package may be importable but not installed. Without an entry point, the script would train to its end.
    """
    metadata = folder / "site" / "lightning_det_check-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning-det-check\nVersion: 0\n")
    groups = (f"[{namespace}.callbacks_factory]\n" for namespace in ("lightning.pytorch", "pytorch_lightning"))
    entry = f"lightning_det = {callbacks.__module__}:{callbacks.__name__}\n"
    (metadata / "entry_points.txt").write_text("".join(group + entry for group in groups))
    (metadata.parent / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=str(metadata.parent)))
    return str(metadata.parent)


def _notes(files: Files) -> list[dict[str, Any]] | None:
    """The notes of all ranks, or None until every rank has written its notes."""
    if not files.notes(0).exists():
        return None
    paths = list(map(files.notes, range(json.loads(files.notes(0).read_text())["ranks"])))
    return [json.loads(path.read_text()) for path in paths] if all(map(Path.exists, paths)) else None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _SHOWN_BYTES, 0))
        return file.read().decode(errors="backslashreplace")
