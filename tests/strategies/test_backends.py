"""What the environment says of the backend, and the devices that are refused."""

import os

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.strategies.configurations import recipe, with_strategy
from tests.support.namespace import DeterministicDDPStrategy, pl
from tests.support.processes import on_ranks
from tests.support.runs import Recipe, train


def resumes_under_another_algorithm(root):
    reasons = []
    for name, hook in {"ours": None, "theirs": allreduce_hook}.items():
        chosen = with_strategy(recipe(max_epochs=1), lambda hook=hook: DeterministicDDPStrategy(ddp_comm_hook=hook))
        os.environ["NCCL_ALGO"] = "Ring"
        source = train(root, chosen, name).checkpoints[0]
        os.environ["NCCL_ALGO"] = "Tree"
        reasons.append(train(root, chosen, "resumed", source).report.reason)
    return reasons, torch.load(source)["lightning_det"]["ranks"][0]["environment"]


def test_the_backends_settings_count_only_where_it_orders_the_sums(tmp_path):
    (ours, theirs), recorded = on_ranks(resumes_under_another_algorithm, tmp_path)[0]
    assert "environment" not in ours and theirs.endswith("has changed: NCCL_ALGO was Ring and is Tree")
    assert [recorded[name] for name in ("backend", "nodes", "ranks on the node", "NCCL_PROTO")] == ["gloo", 1, 3, None]


class AnyDevice(pl.accelerators.CPUAccelerator):
    """torch knows the device's name without torch_xla, which has no build for this torch."""

    def setup_device(self, device):
        pass


def test_xla_is_refused_before_anything_is_written(tmp_path):
    strategy = pl.strategies.SingleDeviceStrategy("xla", AnyDevice())
    strategy.teardown = lambda: None
    with pytest.raises(RuntimeError, match="does not support XLA devices"):
        train(tmp_path, Recipe(), strategy=lambda: strategy, accelerator="auto")
    assert not list(tmp_path.iterdir())
