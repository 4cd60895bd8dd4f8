"""The private parts of DistributedDataParallel, as stock Lightning sets it up. One rank is enough to see them."""

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.trainer.internals.assumptions import Journal, assumes, build, fit, note_calls


def fit_with_ddp(folder):
    seen = {}

    def before_the_first_batch(module):
        model = module.trainer.strategy.model
        seen["hooks"] = [bool(model._get_ddp_logging_data().get("comm_hook"))]
        model.register_comm_hook(None, allreduce_hook)
        seen["hooks"] += [bool(model._get_ddp_logging_data().get("comm_hook")), len(model._comm_hooks)]

    def after_the_window(module):
        seen["reduced"] = module.trainer.strategy.model.reducer._get_local_used_map().tolist()

    module = Journal(on_train_start=before_the_first_batch, on_train_epoch_end=after_the_window)
    module.used_first, module.unused = torch.nn.Parameter(torch.ones(())), torch.nn.Parameter(torch.ones(()))
    module.training_step = lambda batch: module.weight * (1 if batch.any() else module.used_first)
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=True)
    fit(folder, module, strategy=strategy, devices=1, accumulate_grad_batches=2, limit_train_batches=2)
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return on_ranks(fit_with_ddp, tmp_path_factory.mktemp("ddp"), ranks=1)[0]


@assumes("ddp.py", "DDP tells whether it has a communication hook, and takes one until the first batch")
def test_a_hook_can_be_added_late(seen):
    assert seen["hooks"] == [False, True, 1]


@assumes("ddp.py", "DDP reduces the parameters that any batch of an accumulation window has used, and no others")
def test_a_window_remembers_the_used_parameters(seen):
    assert seen["reduced"] == [1, 1, 0]


@assumes("ddp.py", "`_setup_model`, which det_horovod overrides, comes between the device and the optimizers")
def test_where_a_strategy_wraps_the_model(tmp_path):
    trainer, module = build(tmp_path), Journal(configure_optimizers=None)
    note_calls(module.calls, trainer.strategy, "model_to_device", "_setup_model")
    trainer.fit(module)
    assert module.calls[:3] == ["model_to_device", "_setup_model", "configure_optimizers"]
