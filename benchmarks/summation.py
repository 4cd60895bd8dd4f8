"""A DDP step with the fixed-order sum against one with the stock all-reduce, on three gloo ranks."""

import copy
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import OURS, report, seconds_a_call, take_turns
from lightning_det.ranks.summation import FixedOrderSum

RANKS = 3


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def _on_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()) for _ in range(6)))
    models = {name: DistributedDataParallel(copy.deepcopy(net)) for name in ("stock DDP", OURS)}
    models[OURS].register_comm_hook(None, FixedOrderSum(dist.group.WORLD, torch.device("cpu")).hook)
    batch = torch.randn(128, 2048)
    steps = {name: partial(_step, model, torch.optim.SGD(model.parameters()), batch) for name, model in models.items()}
    timings = take_turns({name: partial(seconds_a_call, step, 2, dist.barrier) for name, step in steps.items()}, 21)
    if rank == 0:
        report(f"DDP step on {RANKS} gloo ranks, 25M parameters, batch 128", timings, 1.15)
    dist.destroy_process_group()


def on_three_ranks() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (folder,), RANKS)
