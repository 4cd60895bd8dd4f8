"""Starts real scripts under `lightning-det run`."""

import re
import sys
import time
from pathlib import Path

from tests.support.processes import finish, kill_tree, start

SCRIPT = Path(__file__).with_name("unchanged_script.py")
RUN = (sys.executable, "-m", "lightning_det", "run")
_SECONDS_TO_A_HANG = 300


def results_in(output):
    return re.findall(r"Result \d \w{16} \w{16}", output)


def steps_in(output):
    return [int(step) for step in re.findall(r"Step (\d+)", output)]


def to_its_end(folder, *command, every="15m", succeeds=True):
    folder.mkdir(exist_ok=True)
    return finish(start(*RUN, "job", "--every", every, "--", *command, cwd=folder), succeeds=succeeds)


def until_step(folder, *command, every="15m", steps=1):
    """Gives the process, once it has begun so many steps, and the file with its output."""
    folder.mkdir(exist_ok=True)
    log = folder / "output.txt"
    with log.open("w") as file:
        process = start(*RUN, "job", "--every", every, "--", *command, cwd=folder, stdout=file, SECONDS_A_STEP="0.03")
    deadline = time.monotonic() + _SECONDS_TO_A_HANG
    while len(steps_in(log.read_text())) < steps:
        if time.monotonic() > deadline:
            kill_tree(process.pid)
        assert process.poll() is None, log.read_text()
        time.sleep(0.01)
    return process, log
