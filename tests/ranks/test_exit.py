"""No thread may free a tensor once a fit is over. While Python exits, that aborts the rank of a good run."""

import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lightning_det.ranks import summation
from lightning_det.ranks.distributed import DistributedRanks
from tests.strategies.configurations import recipe, with_strategy
from tests.support.model import Model
from tests.support.processes import join_gloo, on_ranks
from tests.support.runs import train


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("lightning_det")]


class NotesThreads(Model):
    def on_train_end(self):
        self.during = our_threads()
        sys.setswitchinterval(100)  # other threads now run only while this one waits

    def on_fit_end(self):
        self.after = our_threads()


def threads_during_and_after(root):
    model = train(root, with_strategy(recipe(NotesThreads), "det_ddp")).model
    return model.during, model.after


def test_the_sums_thread_ends_with_the_fit(tmp_path):
    assert on_ranks(threads_during_and_after, tmp_path) == [(["lightning_det sum"], [])] * 3


def threads_after_closing_alone():
    join_gloo()
    fixed = summation.FixedOrderSum(dist.group.WORLD, torch.device("cpu"))
    left = None
    if dist.get_rank() == 0:
        summation._SECONDS_TO_CLOSE = 0.1
        fixed.hook(None, SimpleNamespace(buffer=lambda: torch.ones(4), is_last=lambda: True))
        fixed.close()
        left = our_threads()
    dist.barrier()
    return left


def test_closing_gives_up_on_a_rank_that_never_comes():
    assert on_ranks(threads_after_closing_alone, ranks=2)[0] == ["lightning_det sum"]


def gloo_frees_a_tensor_after(exchange):
    """Keeps one of gloo's threads on rank 0 busy with a finished collective, as a loaded machine does."""
    rank = join_gloo()
    returned, freed_late = threading.Event(), threading.Event()
    tensor = torch.ones(3)
    if rank == 0:
        weakref.finalize(tensor, lambda: returned.is_set() and freed_late.set())
        patience = None if exchange == "stock control" else 1
        dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: returned.wait(patience))
        dist.send(torch.ones(1), 1)
    else:
        dist.recv(torch.ones(1), 0)  # a collective that is already done would run the callback in the main thread
        dist.all_reduce(tensor)
    del tensor
    if exchange == "stock control":
        dist.all_gather_object([None, None], rank)
    else:
        assert DistributedRanks(torch.device("cpu")).exchange(rank) == [0, 1]
    returned.set()
    return rank == 0 and freed_late.wait(60 if exchange == "stock control" else 2)


@pytest.mark.parametrize("exchange", ["ours", "stock control"])
def test_an_exchange_leaves_gloo_nothing_to_free(exchange):
    assert on_ranks(gloo_frees_a_tensor_after, exchange, ranks=2)[0] == (exchange == "stock control")
