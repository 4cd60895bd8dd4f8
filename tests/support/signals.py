"""What launchers and schedulers do to a job."""

import os
import signal
import time
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def pythons_ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)


def slurm_variables(folder, ranks=1, rank=0):
    """Those of a task of job 77, whose `scontrol` appends its arguments to `scontrol.called` in `folder`."""
    if rank == 0:
        (scontrol := folder / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.called"\n')
        scontrol.chmod(0o755)
    counts = {"NTASKS": ranks, "NTASKS_PER_NODE": ranks, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "JOB_ID": 77}
    variables = {f"SLURM_{name}": str(value) for name, value in counts.items()}
    return variables | {"SLURM_JOB_NAME": "job", "PATH": f"{folder}:{os.environ['PATH']}"}


def signal_trees(number, *pids):
    """As `srun` does. Returns the processes that got the signal."""
    everyone = [process for pid in map(psutil.Process, pids) for process in (pid, *pid.children(recursive=True))]
    for process in everyone:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return everyone


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
