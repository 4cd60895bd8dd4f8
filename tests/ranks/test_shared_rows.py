"""Ranks on one GPU add in its memory, with the bits that a backend would give."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_det.ranks import ddp, shared_rows
from lightning_det.ranks.card import card_of
from lightning_det.ranks.summation import mean_of_rows, reduce_in_slices
from tests.ranks.test_reductions import everyones
from tests.support.card import HostCard
from tests.support.processes import join_gloo, on_ranks

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def adds_as_the_backend_does(device):
    rank, group = join_gloo(), dist.group.WORLD
    shared_rows._BYTES_A_ROW = 1024
    shared = shared_rows.share_rows(card_of(torch.device(device)) or HostCard(), group)
    for length in (0, 1, 2, 256, 257, 5003):
        for dtype in (torch.float32, torch.bfloat16, torch.float64):
            own = everyones(length, dtype=dtype)[rank].to(device)
            shared.reduce(found := own.clone(), mean_of_rows)
            reduce_in_slices(own, group, mean_of_rows, own.new_empty)
            assert found.equal(own)
    torch.testing.assert_close(found.cpu(), everyones(length, dtype=dtype).mean(0))

    assert shared_rows.share_rows(HostCard(f"card {rank % 2}"), group) is None


@pytest.mark.parametrize("device", DEVICES)
def test_the_sum_is_that_through_a_backend(device):
    on_ranks(adds_as_the_backend_does, device)


def refuse(*_):
    raise RuntimeError("operation not supported")


def warnings_without_ipc():
    rank, group = join_gloo(), dist.group.WORLD
    found = []
    for failing_rank, owner, name in [(2, shared_rows.pickle, "loads"), (0, shared_rows.ForkingPickler, "dumps")]:
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            if rank == failing_rank:
                patch.setattr(owner, name, refuse)
            assert shared_rows.share_rows(HostCard(), group) is None
        found += [str(warning.message) for warning in caught if "lightning_det" in str(warning.message)]
    return found


def test_where_one_rank_cannot_share_memory_none_does():
    first, *others = on_ranks(warnings_without_ipc)
    assert len(first) == 2 and all(text.endswith("It failed with: operation not supported") for text in first)
    assert others == [[], []]


def two_ranks_average_as_ddp_does(device):
    rank = join_gloo()
    card = card_of(torch.device(device)) or HostCard()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        ends = torch.finfo(dtype)
        scales = torch.tensor([ends.tiny / 8, 1, ends.max / 2]).repeat(999)
        inputs = (everyones(len(scales)).clamp(-1.9, 1.9)[:2] * scales).to(device, dtype)
        found = []
        for is_ours in (False, True):
            model = DistributedDataParallel(torch.nn.Linear(len(scales), 1, False, device, dtype))
            hook = is_ours and ddp.fix_order_of_sums(model, torch.device(device), card=card)
            model(inputs[rank]).backward()
            found.append(model.module.weight.grad[0])
        assert hook.summation._shared
        hook.close()
        assert found[0].equal(found[1]) and not found[0].equal(inputs.float().sum(0).div(2).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_keep_the_bits_of_ddp_at_the_ends_of_the_range(device):
    on_ranks(two_ranks_average_as_ddp_does, device, ranks=2)
