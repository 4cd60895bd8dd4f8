"""A loader's workers outlast a launcher's signal, and nothing else."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_det import Deterministic
from lightning_det.data.worker_signals import outlast_stop_signals, worker_context
from tests.support.namespace import pl
from tests.support.processes import Job, on_ranks, python
from tests.support.signals import has_ended, wait_until

FOR_EVER = 600
SECONDS_OF_A_CHILD = 20
SLEEP = ["sleep", str(SECONDS_OF_A_CHILD)]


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
    if protected:
        vars(loader).update(worker_context(loader))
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
    assert on_ranks(terminates_its_worker, tmp_path / "started", ranks=1) == [-signal.SIGKILL]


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


def is_sigterm_blocked():
    sys.exit(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []))


class SignalsItsGroup(pl.LightningModule):
    def training_step(self, batch):
        if batch.item() == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.5)  # a slow step, in which PyTorch would notice a dead worker
            self.workers_alive = [worker.is_alive() for worker in multiprocessing.active_children()]

    def configure_optimizers(self):
        return None


def stop_of_the_group(root, method, callbacks):
    os.setsid()
    multiprocessing.set_forkserver_preload(["tests.support.preloaded"])
    loader = DataLoader(range(9), num_workers=1, multiprocessing_context=method)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=root, callbacks=[kind() for kind in callbacks], logger=False
    )
    model = SignalsItsGroup()
    with pytest.raises((SystemExit, RuntimeError)):
        trainer.fit(model, loader)
    other = multiprocessing.get_context(method).Process(target=is_sigterm_blocked)
    other.start()
    other.join()
    return getattr(model, "workers_alive", None), other.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_they_outlast_a_signal_to_the_group_under_any_start_method(tmp_path, method):
    assert on_ranks(stop_of_the_group, tmp_path, method, [Deterministic], ranks=1) == [([True], 0)]
    assert on_ranks(stop_of_the_group, tmp_path, method, [], ranks=1) != [([True], 0)]


def gets_stuck(started):
    started.write_text(str(os.getpid()))
    time.sleep(FOR_EVER)


def begin_protected(_):
    outlast_stop_signals()


def waits_for_a_fork_servers_worker(started):
    dataset = Calls(partial(gets_stuck, started))
    loader = DataLoader(
        dataset, None, num_workers=1, worker_init_fn=begin_protected, multiprocessing_context="forkserver"
    )
    vars(loader).update(worker_context(loader))
    next(iter(loader))


@pytest.mark.slow
def test_a_fork_server_and_its_worker_do_not_outlast_their_rank(tmp_path):
    [rank] = Job(1, waits_for_a_fork_servers_worker, started := tmp_path / "started").processes
    wait_until(lambda: started.exists() and started.read_text())
    worker = psutil.Process(int(started.read_text()))
    server = worker.parent()
    assert server.ppid() == rank.pid
    rank.kill()
    wait_until(lambda: has_ended(worker) and has_ended(server), seconds=30)


EXITS_WITH_A_STUCK_WORKER = """
import pathlib
from tests.data.test_worker_signals import stuck_worker

still_open = stuck_worker(pathlib.Path("started"))
"""


@pytest.mark.slow
def test_a_program_exits_quietly_while_they_are_busy(tmp_path):
    assert "Error" not in python("-c", EXITS_WITH_A_STUCK_WORKER, cwd=tmp_path)


def end(child, number):
    os.kill(child, number)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def by_subprocess(number):
    child = subprocess.Popen(SLEEP)
    child.send_signal(number)
    return child.wait()


def by_shell(number):
    return os.waitstatus_to_exitcode(os.system(f"kill -{number} $$"))


def by_posix_spawn(number):
    return end(os.posix_spawnp(SLEEP[0], SLEEP, os.environ), number)


def by_fork(number):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, b"ready")
            time.sleep(SECONDS_OF_A_CHILD)
        except KeyboardInterrupt:
            os._exit(2)
        os._exit(1)
    os.read(reading, 5)
    return end(child, number)


def by_exec(number):
    if not (child := os.fork()):
        os.execvp("sh", ["sh", "-c", f"kill -{number} $$"])
    return end(child, 0)


def by_multiprocessing(number):
    multiprocessing.current_process().daemon = False  # as datasets do that need processes of their own
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    child = context.Process(target=lambda: (ready.set(), time.sleep(SECONDS_OF_A_CHILD)))
    child.start()
    ready.wait()
    os.kill(child.pid, number)
    child.join()
    return child.exitcode


def ends_of_children():
    ways = [by_subprocess, by_shell, by_posix_spawn, by_fork, by_exec, by_multiprocessing]
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    return json.dumps({way.__name__: [way(int(number)) for number in numbers] for way in ways})


class Streams(IterableDataset):
    def __iter__(self):
        yield ends_of_children()


class Keeps(pl.LightningModule):
    def training_step(self, batch):
        self.ends = json.loads(batch)

    def configure_optimizers(self):
        return None


def ends_in_a_fit(root, dataset, callbacks):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=root, callbacks=[kind() for kind in callbacks], logger=False
    )
    trainer.fit(model := Keeps(), loader)
    return model.ends


@pytest.mark.parametrize("dataset", [Calls(ends_of_children), Streams()], ids=["map-style", "stream"])
def test_their_children_end_as_they_do_without_the_callback(tmp_path, dataset):
    [usual] = on_ranks(ends_in_a_fit, tmp_path, dataset, [], ranks=1)
    assert usual["by_shell"] == usual["by_subprocess"] == [-signal.SIGTERM, -signal.SIGINT, -signal.SIGUSR1]
    assert on_ranks(ends_in_a_fit, tmp_path, dataset, [Deterministic], ranks=1) == [usual]
