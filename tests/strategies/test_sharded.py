"""FSDP2 on three CPU ranks, with full and sharded checkpoints."""

from functools import partial

import pytest
from torch.distributed.fsdp import fully_shard

from lightning_det import DeterministicMixin
from tests.core.test_agreement import attempt
from tests.strategies.configurations import recipe, with_strategy
from tests.support.faults import STEP, Faulty
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import AT_VALIDATION_END, assert_resumes, train
from tests.trainer.test_stops import with_kill


class Strategy(DeterministicMixin, pl.strategies.ModelParallelStrategy):
    pass


class Sharded(Faulty):
    def configure_model(self):
        for layer in (self.first, self.norm, self.last):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def sharded(folders, fault=None, **options):
    strategy = partial(Strategy, data_parallel_size=3, tensor_parallel_size=1, save_distributed_checkpoint=folders)
    return with_strategy(recipe(partial(Sharded, fault, rank=1), **options), strategy)


def resumes(root, folders):
    chosen = sharded(folders, save=AT_VALIDATION_END, accumulate_grad_batches=3, val_check_interval=2)
    return assert_resumes(root, chosen, every=2).checkpoints[0].is_dir()


@pytest.mark.parametrize("folders", [False, True], ids=["full", "sharded"])
def test_resumes_inside_a_window(tmp_path, folders):
    assert on_ranks(resumes, tmp_path, folders) == [folders] * 3


def outcome(root, folders, name, source=None):
    chosen = sharded(folders, save={"every_n_train_steps": 5})
    run = train(root, with_kill(chosen) if name == "killed" else chosen, name, source)
    return run.state, run.report.status


def diverges(root, folders, source):
    run, stopped, _ = attempt(root, sharded(folders, "grad"), "diverged", source)
    return stopped, run.report.divergence.step, run.report.divergence.rank, run.report.divergence.names


@pytest.mark.parametrize("folders", [False, True], ids=["full", "sharded"])
@pytest.mark.slow
def test_kill_and_resume(tmp_path, folders):
    whole = on_ranks(outcome, tmp_path, folders, "whole")
    assert on_ranks(outcome, tmp_path, folders, "killed") == [None] * 3
    source = tmp_path / "killed" / "0000.ckpt"
    assert on_ranks(outcome, tmp_path, folders, "resumed", source) == [(state, "verified") for state, _ in whole]
    assert on_ranks(diverges, tmp_path, folders, source) == [(True, STEP, 1, ["first.weight"])] * 3
