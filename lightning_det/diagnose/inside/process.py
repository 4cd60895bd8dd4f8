"""The job of a process that a command has started. This file must not import torch before the script does."""

import fcntl
import json
import os
import signal
import threading
from functools import cache

from _lightning_det_entry import JOB_VARIABLE
from lightning_det.diagnose.guard.folders import Folders
from lightning_det.diagnose.job import Job


@cache
def present_job() -> Job:
    return Job.read(os.environ[JOB_VARIABLE])


def folders_of(job: Job) -> Folders:
    return Folders(**json.loads(job.files.folders.read_text()))


@cache
def prepare_training() -> None:
    """The file that joins a host calls this once it is clear that this process trains."""
    job = present_job()
    os.environ.update(folders_of(job).variables)  # the script may have pointed a compiler's cache at its project
    threading.Thread(target=_end_with_command, args=(job,), daemon=True).start()


def _end_with_command(job: Job) -> None:
    """The command holds this lock for as long as it lives, so even a SIGKILL to it leaves no script running."""
    with job.files.job.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)
