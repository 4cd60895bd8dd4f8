"""`DeterministicDDPStrategy(ranks=R)`: one run, on any number of devices."""

import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest
import torch

from tests.strategies import job
from tests.strategies.configurations import recipe, with_strategy
from tests.strategies.test_launchers import VERIFIED, outcomes
from tests.support.model import Model
from tests.support.namespace import DeterministicDDPStrategy, pl
from tests.support.processes import finish, free_port, kill_tree, on_ranks, start
from tests.support.runs import train
from tests.support.signals import has_ended, wait_until


class Contrastive(Model):
    def loss(self, batch):
        own = self(batch)
        everyones = self.all_gather(own, sync_grads=True).flatten(0, 1)
        return (own @ everyones.T).logsumexp(1).mean() / self.trainer.strategy.reduce(own.detach().std())


def on_devices(devices, ranks=3):
    return with_strategy(recipe(Contrastive, max_epochs=2), partial(DeterministicDDPStrategy, ranks=ranks), devices)


def moves_between_layouts(root):
    whole = train(root, on_devices(3, None))
    assert train(root, on_devices(2), "fresh").state == whole.state
    torch.set_num_threads(2)  # as on a machine with more cores
    source = whole.checkpoints[0]
    for devices in (3, 2, 1):
        run = train(root, on_devices(devices), f"on{devices}", source)
        assert (run.trainer.world_size, torch.get_num_threads()) == (3, 1)
        assert (run.report.status, run.state) == ("verified", whole.state)
        assert "environment" not in run.report.reason
        source = run.checkpoints[1]


def test_a_checkpoint_of_any_layout_resumes_on_any_other(tmp_path):
    on_ranks(moves_between_layouts, tmp_path)


def threads_of_a_fresh_run(root):
    del os.environ["OMP_NUM_THREADS"]
    os.sched_getaffinity = lambda pid: range(12)
    return [
        (train(root, on_devices(1, ranks), max_epochs=0), os.environ.pop("OMP_NUM_THREADS"), torch.get_num_threads())[2]
        for ranks in (None, 1)
    ]


def test_the_threads_do_not_follow_the_cores(tmp_path):
    assert on_ranks(threads_of_a_fresh_run, tmp_path, ranks=1) == [[12, 1]]


def refuses_other_ranks(root, source):
    with pytest.raises(ValueError, match=r"run with 1 rank, but the strategy has ranks=2\. Pass ranks=1"):
        train(root, on_devices(1, 2), "resumed", source)


def test_ranks_that_contradict_the_checkpoint_change_nothing(tmp_path):
    source = train(tmp_path, recipe(max_epochs=1)).checkpoints[0]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    on_ranks(refuses_other_ranks, tmp_path, source, ranks=2)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


class TooLarge(Model):
    def configure_optimizers(self):
        raise torch.OutOfMemoryError("Out of memory.")


def runs_out_of_memory(root):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        train(root, with_strategy(recipe(TooLarge), partial(DeterministicDDPStrategy, ranks=3), 2))
    return str(raised.value)


def test_too_little_memory_names_the_sharing(tmp_path):
    first, alone, third = on_ranks(runs_out_of_memory, tmp_path)
    assert first == third and "Out of memory.\nlightning_det: under ranks=3, 2 ranks share this device" in first
    assert alone == "Out of memory."


@pytest.mark.parametrize(
    ("ranks", "layout", "variables", "message"),
    [
        (2, {"devices": 3}, {}, "3 devices, but the run has only ranks=2"),
        (3, {"devices": 2, "num_nodes": 2}, {}, "4 devices, but the run has only ranks=3"),
        (3, {"devices": 2}, {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, "started 2 processes, but ranks=3 needs"),
        *((ranks, {}, {}, "ranks must be an integer of 1 or more") for ranks in (0, "3", True, 2.0)),
    ],
)
def test_a_layout_that_cannot_be_is_refused(ranks, layout, variables, message):
    os.environ.update(variables)
    with pytest.raises(ValueError, match=message):
        pl.Trainer(accelerator="cpu", strategy=DeterministicDDPStrategy(ranks=ranks), **layout)


@pytest.mark.slow
def test_nodes_with_unequal_shares(tmp_path):
    on_ranks(job.main, tmp_path, "det_ddp", 3, 1, "whole")
    (tmp_path / "kill").symlink_to(tmp_path / "whole")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = (sys.executable, job.__file__, tmp_path, "ranks=3", 1, 2, "resume")
    for node in [start(*command, NODE_RANK=str(node), **shared) for node in (0, 1)]:
        assert "environment" not in finish(node)
    assert outcomes(tmp_path, "resume") == [[weights, VERIFIED[0], 7] for weights, _, _ in outcomes(tmp_path, "whole")]


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "moment"), [(0, "start"), (0, "training"), (1, "training")])
def test_a_rank_that_dies_leaves_no_process(tmp_path, victim, moment):
    with (tmp_path / "log").open("w") as log:
        launcher = start(sys.executable, job.__file__, tmp_path, "ranks=2", 1, 1, "endless", stdout=log)
    everyone = [first := psutil.Process(launcher.pid)]
    try:
        wait_until(first.children if moment == "start" else lambda: len(first.children(recursive=True)) >= 3)
        time.sleep(0.2)
        everyone += first.children(recursive=True)
        other = next(item for item in first.children() if item.environ().get("LOCAL_RANK") == "1")
        (first, other)[victim].send_signal(signal.SIGKILL)
        assert launcher.wait(120)
        wait_until(lambda: all(map(has_ended, everyone)))
    finally:
        for process in everyone:
            kill_tree(process.pid)
