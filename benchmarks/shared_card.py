"""A step of several ranks on one GPU, against as many steps of a single process."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from benchmarks import zoo
from benchmarks.fitting import ON_GPU, repeating, seconds_a_step
from benchmarks.models import Job, gpt2
from benchmarks.timing import OURS, judged
from lightning_det.strategies.pytorch_lightning import DeterministicDDPStrategy


def _on_rank(rank: int, ranks: int, port: int, make: Callable[[], Job], steps: int, results: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    logging.disable(logging.INFO)
    model, batch = make()
    options = {"strategy": DeterministicDDPStrategy(ranks=ranks), "use_distributed_sampler": False} if ranks > 1 else {}
    seconds = seconds_a_step(OURS, model, repeating(*batch), steps, **ON_GPU, **options)
    if rank == 0:
        results.put(seconds)


def _seconds_a_step(ranks: int, make: Callable[[], Job], steps: int) -> float:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_on_rank, (ranks, find_free_network_port(), make, steps, results), ranks)
    return results.get()


def measure() -> None:
    torch.cuda.empty_cache()
    for title, make, ranks, steps, most in [
        ("ResNet-50, batch 128", partial(zoo.build, "ResNet-50"), 4, 40, 1.25),
        ("GPT-2 small, 16 x 1024, in turns", gpt2, 8, 6, None),
    ]:
        alone, shared = (_seconds_a_step(count, make, steps) for count in (1, ranks))
        cost = shared / (ranks * alone)
        print(f"{title}: {alone * 1e3:.1f} ms alone, {shared * 1e3:.1f} ms for {ranks} ranks on one card")
        print(f"  {cost:.3f}x of {ranks} single steps" + (f", {judged(cost, most)}" if most else ""), flush=True)
