"""Real DeepSpeed on three ranks: over NCCL where there is a GPU, since DeepSpeed then takes it, else on the CPU."""

import logging
import os
from functools import partial

import pytest
import torch

from lightning_det import DeterministicMixin
from tests.core.test_agreement import attempt
from tests.strategies.configurations import on_nodes, recipe, with_strategy
from tests.support.model import Model, sha
from tests.support.namespace import pl
from tests.support.processes import as_a_node, on_ranks
from tests.support.runs import train
from tests.trainer.test_stops import with_kill

pytestmark = pytest.mark.deepspeed


class Strategy(DeterministicMixin, pl.strategies.DeepSpeedStrategy):
    pass


class OnCpu(Strategy):
    """Lightning's strategy asks for CUDA, but DeepSpeed itself does not."""

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config, dist_init_required=False)[:2]

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo serves, and needs no compiler
        self.setup_distributed()

    def setup_distributed(self):
        pl.strategies.DDPStrategy.setup_distributed(self)
        self._init_deepspeed_distributed()


class Drifts(Model):
    """With `drift`, rank 1 has another gradient in step 6, and the same loss."""

    def __init__(self, drift=False):
        super().__init__()
        self.drift = drift

    def loss(self, batch):
        loss = super().loss(batch)
        if self.drift and self.training and (self.global_step, self.global_rank) == (6, 1):
            loss.register_hook(lambda gradient: gradient * 1.5)
        return loss


def zero(stage, model=Drifts, every=5, **options):
    place, kind = (on_nodes, Strategy) if torch.cuda.is_available() else (with_strategy, OnCpu)
    strategy = partial(kind, stage=stage, logging_level=logging.ERROR, reduce_bucket_size=99, allgather_bucket_size=100)
    return place(recipe(model, save={"every_n_train_steps": every}, **options), strategy)


def ending(run):
    """Read from the engine, so that it owes nothing to the package."""
    state = run.trainer.optimizers[0].optimizer.state
    return sha([[partition, state[partition]] for partition in state]), run.report.status, run.report.verified_steps


# An epoch has four batches, so DeepSpeed's windows of three part from Lightning's after the first step.
WINDOWS = {"accumulate_grad_batches": 3, "every": 1, "max_epochs": 2}


def own_file(root):
    return root / f"whole {os.environ['NODE_RANK']} {os.environ['LOCAL_RANK']}.pt"


def until_killed(root, stage):
    torch.save(ending(train(root, zero(stage)))[0], own_file(root))
    train(root, with_kill(zero(stage)), "killed")


def resumes(root, stage):
    source, whole = root / "killed" / "0000.ckpt", torch.load(own_file(root))
    assert ending(train(root, zero(stage), "resumed", source)) == (whole, "verified", 3)
    run, stopped, _ = attempt(root, zero(stage, partial(Drifts, drift=True)), "diverged", source)
    assert (stopped, run.report.divergence.step, run.report.divergence.kind) == (True, 6, "grad")

    for precision in ("32-true", "bf16-true"):
        whole = train(root, chosen := zero(stage, precision=precision, **WINDOWS), precision)
        resumed = train(root, chosen, "inside", whole.checkpoints[1])
        assert ending(resumed)[:2] == (ending(whole)[0], "verified"), (precision, resumed.report.reason)

    if stage == 2:  # stage 3 has replaced PyTorch's linear layer for the rest of its process
        whole = train(root, chosen := zero(1, **WINDOWS), "first stage")
        reports = [attempt(root, chosen, "again", source)[0].report for source in whole.checkpoints[:2]]
        assert [report.status for report in reports] == ["verified", "unverifiable"]
        assert "inside DeepSpeed's window of 3 batches" in reports[1].reason


@pytest.mark.parametrize("stage", [2, 3])
def test_kill_and_resume(tmp_path, stage):
    run = partial(on_ranks, as_a_node) if torch.cuda.is_available() else on_ranks
    assert run(until_killed, tmp_path, stage) == [None] * 3
    run(resumes, tmp_path, stage)
