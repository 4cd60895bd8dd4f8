"""Sums between ranks, whose order must depend on the ranks alone."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather

from lightning_det.kernels import select_arithmetic
from lightning_det.ranks.reductions import sums_in_fixed_order
from tests.strategies.configurations import recipe, with_strategy
from tests.support.model import Model
from tests.support.processes import join_gloo, on_ranks
from tests.support.runs import train


def everyones(*shape, dtype=torch.float32):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_order(rows):
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return (wide[0] + wide[1] + wide[2]).to(rows.dtype)


def sums(device):
    rank = join_gloo()
    stock = dist.all_reduce
    with sums_in_fixed_order():
        for shape in [(), (0,), (2,), (7, 1001)]:
            for dtype in (torch.float32, torch.bfloat16, torch.float64):
                rows = everyones(*shape, dtype=dtype).to(device)
                for mode in (nullcontext, torch.inference_mode):
                    with mode():
                        total, mean = rows[rank].clone(), rows[rank].clone().t()
                    dist.all_reduce(total)
                    dist.all_reduce(mean, op=dist.ReduceOp.AVG, group=dist.group.WORLD)
                    assert total.equal(in_order(rows)) and mean.t().equal(in_order(rows) / 3)

        rows = everyones(3, 501).to(device)
        dist.all_reduce(largest := rows[rank].clone(), dist.ReduceOp.MAX)
        assert largest.equal(rows.amax(0))

        # NCCL's backward pass of all_gather must give what the other backends' gives.
        own = torch.zeros(501, device=device, requires_grad=True)
        torch.autograd.backward(all_gather(own), list(rows[rank]))
        dist.reduce_scatter(scattered := torch.empty_like(own), list(rows[rank]))
        assert scattered.equal(own.grad)

        dist.all_reduce(saved_for_backward := own.exp())
        saved_for_backward.sum().backward()

        select_arithmetic(1)
        dist.all_reduce(released := rows[rank].clone())
    stock(control := rows[rank].clone())
    assert dist.all_reduce is stock and released.equal(control) and not control.equal(in_order(rows))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_sums_follow_the_ranks_unless_the_run_is_of_version_1(device):
    on_ranks(sums, device)


class Reduces(Model):
    def on_train_epoch_end(self):
        self.total = self.trainer.strategy.reduce(everyones(1001)[self.global_rank], reduce_op="sum")


def reduces_in_order(root):
    runs = [train(root, with_strategy(recipe(Reduces, max_epochs=1), name)) for name in ("det_ddp", "ddp")]
    return [run.model.total.equal(in_order(everyones(1001))) for run in runs]


def test_a_fit_sums_in_that_order(tmp_path):
    assert on_ranks(reduces_in_order, tmp_path) == [[True, True]] * 3
