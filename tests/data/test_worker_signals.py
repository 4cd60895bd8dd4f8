"""A loader's workers outlast a launcher's signal, and nothing else."""

import multiprocessing
import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset

from lightning_det.data.worker_signals import outlast_stop_signals, starting_workers
from tests.support.processes import Job, on_ranks
from tests.support.signals import has_ended, wait_until

FOR_EVER = 600


class Calls(Dataset):
    def __init__(self, act):
        self.act = act

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.act()


def load(act, start=lambda: None, *, protected=True):
    def begin(_):
        start()
        if protected:
            outlast_stop_signals()

    loader = DataLoader(Calls(act), None, num_workers=1, worker_init_fn=begin, multiprocessing_context="fork")
    if not protected:
        return iter(loader)
    with starting_workers(loader):
        return iter(loader)


def from_outside(name):
    subprocess.run(["sh", "-c", f"kill -{name} {os.getpid()}"], check=True)
    time.sleep(0.05)
    return "alive"


def fates(protected):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    for name in ("TERM", "INT", "USR1"):
        act = partial(from_outside, name)
        for steps in ((act,), (lambda: "alive", act)) if protected else ((act,),):
            try:
                found.append(next(load(*steps, protected=protected)))
            except RuntimeError:
                found.append("dead")
        if not protected:  # PyTorch needs seconds to miss a worker that has left quietly
            break
    return found


def test_they_outlast_signals_from_their_first_moment():
    assert on_ranks(fates, True, ranks=1) == [["alive"] * 6]
    assert on_ranks(fates, False, ranks=1) == [["dead"]]


def stuck_worker(started):
    batches = load(lambda: (started.touch(), time.sleep(FOR_EVER)))
    wait_until(started.exists)
    return batches, multiprocessing.active_children()[0]


def terminates_its_worker(started):
    _, worker = stuck_worker(started)
    worker.terminate()
    worker.join()
    return worker.exitcode


def test_their_rank_can_still_end_them(tmp_path):
    assert on_ranks(terminates_its_worker, tmp_path / "started", ranks=1) == [0]


def waits(started):
    _ = stuck_worker(started)
    time.sleep(FOR_EVER)


def test_they_do_not_outlast_their_rank(tmp_path):
    [rank] = Job(1, waits, started := tmp_path / "started").processes
    wait_until(started.exists)
    [worker] = psutil.Process(rank.pid).children()
    rank.kill()
    wait_until(partial(has_ended, worker))
    assert has_ended(worker)


def ends_a_decoder():
    decoder = subprocess.Popen(["sleep", str(FOR_EVER)])
    decoder.terminate()
    return decoder.wait()


def ends_a_fork():
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.write(writing, b"ready")
        time.sleep(FOR_EVER)
    os.read(reading, 5)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def loaded(act):
    return next(load(act))


@pytest.mark.parametrize("act", [ends_a_decoder, ends_a_fork])
def test_their_children_can_still_be_ended(act):
    assert on_ranks(loaded, act, ranks=1) == [-signal.SIGTERM]
