"""Three ranks over real NCCL on one GPU."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

from lightning_det import DeterministicMixin
from lightning_det.state.dtensor import DTensorSeeding
from tests.core.test_agreement import attempt
from tests.strategies import test_sharded as fsdp2
from tests.strategies.configurations import on_nodes, recipe, with_strategy
from tests.strategies.test_fixed_ranks import Contrastive
from tests.support.namespace import DeterministicDDPStrategy, pl
from tests.support.processes import as_a_node, on_ranks
from tests.support.runs import AT_VALIDATION_END, train
from tests.trainer.test_stops import with_kill

pytestmark = pytest.mark.gpu
# The first checkpoint lies inside a window.
WINDOWS = {"save": AT_VALIDATION_END, "accumulate_grad_batches": 3, "val_check_interval": 2}


class DropsOnADTensor(fsdp2.Sharded):
    def loss(self, batch):
        for _ in range(self.global_rank):  # so that the ranks' generators part again
            torch.rand(1, device=self.device)
        ones = DTensor.from_local(torch.ones(99, device=self.device), self.device_mesh["data_parallel"], [Replicate()])
        return super().loss(batch) * torch.nn.functional.dropout(ones, training=self.training).to_local().mean()


class FSDP(DeterministicMixin, pl.strategies.FSDPStrategy):
    pass


def fsdp1(kind):
    return on_nodes(recipe(**WINDOWS), partial(FSDP, auto_wrap_policy={torch.nn.Linear}, state_dict_type=kind))


CONTRASTIVE = recipe(Contrastive, sync_batchnorm=True, accelerator="cuda", **WINDOWS)
SET_UPS = {
    "DDP with SyncBatchNorm": on_nodes(CONTRASTIVE, "det_ddp"),
    "FSDP, full": fsdp1("full"),
    "FSDP, sharded": fsdp1("sharded"),
    "DTensor": on_nodes(
        recipe(partial(DropsOnADTensor, None), options={"per_rank_streams": True}, **WINDOWS),
        partial(fsdp2.Strategy, data_parallel_size=3, tensor_parallel_size=1),
    ),
}


def outcome(root, chosen, name, source=None):
    run = train(root, with_kill(chosen) if name == "killed" else chosen, name, source)
    return run.state, run.report.status, torch.distributed.get_backend()


@pytest.mark.parametrize("name", SET_UPS)
def test_kill_and_resume(tmp_path, name):
    run = partial(on_ranks, as_a_node, outcome, tmp_path, SET_UPS[name])
    whole = run("whole")
    assert run("killed") == [None] * 3
    assert run("resumed", tmp_path / "killed" / "0000.ckpt") == [(state, "verified", "nccl") for state, *_ in whole]


def test_a_checkpoint_of_three_gpus_resumes_on_one(tmp_path):
    whole = on_ranks(as_a_node, outcome, tmp_path, SET_UPS["DDP with SyncBatchNorm"], "whole")
    together = with_strategy(CONTRASTIVE, partial(DeterministicDDPStrategy, ranks=3), 1)
    resumed = on_ranks(outcome, tmp_path, together, "resumed", tmp_path / "whole" / "0000.ckpt")
    assert resumed == [(state, "verified", "gloo") for state, *_ in whole]


def status_without_the_dtensors_state(root, source):
    DTensorSeeding.load_state_dict = lambda *_: None
    return attempt(root, SET_UPS["DTensor"], "resumed", source)[0].report.status


def test_a_dtensor_would_overwrite_the_restored_generators(tmp_path):
    on_ranks(as_a_node, outcome, tmp_path, SET_UPS["DTensor"], "whole")
    source = tmp_path / "whole" / "0000.ckpt"
    assert on_ranks(as_a_node, status_without_the_dtensors_state, tmp_path, source) == ["diverged"] * 3
