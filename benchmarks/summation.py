"""The fixed-order sum on three ranks: its time against the stock all-reduce, and its overlap with the backward pass."""

import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import OURS, report, seconds_a_call, take_turns
from lightning_det.ranks.summation import FixedOrderSum

RANKS = 3


def _net() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)))


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def _on_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    net = _net()
    models = {name: DistributedDataParallel(copy.deepcopy(net)) for name in ("stock DDP", OURS)}
    models[OURS].register_comm_hook(None, FixedOrderSum(dist.group.WORLD, torch.device("cpu")).hook)
    batch = torch.randn(128, 2048)
    steps = {name: partial(_step, model, torch.optim.SGD(model.parameters()), batch) for name, model in models.items()}
    timings = take_turns({name: partial(seconds_a_call, step, 2, dist.barrier) for name, step in steps.items()}, 21)
    if rank == 0:
        report(f"DDP step on {RANKS} gloo ranks, 25M parameters, batch 128", timings, 1.15)
    dist.destroy_process_group()


def _profile_rank(rank: int, folder: str) -> None:
    """NCCL accepts ranks on one card where each poses as a host of its own."""
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=RANKS)
    model = DistributedDataParallel(_net().cuda())
    model.register_comm_hook(None, FixedOrderSum(dist.group.WORLD, torch.device("cuda:0")).hook)
    step = partial(_step, model, torch.optim.SGD(model.parameters()), torch.randn(32_768, 2048, device="cuda"))
    seconds_a_call(step, 3, torch.cuda.synchronize)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_a_call(step, 1, torch.cuda.synchronize)
    sends = [event.time_range for event in profile.events() if "ncclDevKernel" in event.name]
    products = [event.time_range for event in profile.events() if "gemm" in event.name]
    if rank == 0:
        beside = sum(any(send.start < item.end and item.start < send.end for send in sends) for item in products)
        print(f"DDP step on {RANKS} NCCL ranks that share a card, 25M parameters, {len(sends)} NCCL kernels")
        print(f"  {beside} of its {len(products)} matrix products run beside one of them", flush=True)
    dist.destroy_process_group()


def _spawn(function: Callable[[int, str], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(function, (folder,), RANKS)


on_three_ranks, overlap_on_nccl = partial(_spawn, _on_rank), partial(_spawn, _profile_rank)
