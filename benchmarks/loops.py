"""What the package adds to a step of a hand-written loop, against what it adds to a step of a Trainer."""

import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models
from benchmarks.fitting import STOCK, WARM_UP_STEPS, Learner, repeating, seconds_a_step
from benchmarks.timing import OURS, judged, report, take_turns
from lightning_det import DeterministicLoop

PLAIN, LOOP = "A plain loop", "DeterministicLoop"


def _seconds(
    model: Learner, optimizer: torch.optim.Optimizer, batches: Iterable, steps: int, record: Callable
) -> float:
    for step, batch in enumerate(batches):
        if step == WARM_UP_STEPS:
            start = time.perf_counter()
        elif step == WARM_UP_STEPS + steps:
            break
        record(loss=(loss := model.training_step(batch)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (time.perf_counter() - start) / steps


def seconds_by_hand(contender: str, model: Learner, loader: DataLoader, steps: int) -> float:
    torch.manual_seed(0)
    optimizer = model.configure_optimizers()
    if contender == PLAIN:
        return _seconds(model, optimizer, loader, steps, dict)
    with tempfile.TemporaryDirectory() as folder, DeterministicLoop(model, optimizer, ledger_dir=folder) as loop:
        return _seconds(model, optimizer, loop.batches(loader), steps, loop.record)


def _compare(title: str, rounds: int, *job: object) -> None:
    measures = {name: partial(seconds_a_step, name, *job) for name in (STOCK, OURS)}
    timings = take_turns(measures | {name: partial(seconds_by_hand, name, *job) for name in (PLAIN, LOOP)}, rounds)
    report(title, timings)
    callbacks, loops = (timings[ours].median - timings[base].median for ours, base in ((OURS, STOCK), (LOOP, PLAIN)))
    ratio = timings[LOOP].median / timings[OURS].median
    print(f"  The callback adds {callbacks * 1e3:.3f} ms, and the loop {loops * 1e3:.3f} ms.")
    print(f"  A step of the loop takes {ratio:.3f} of one under the callback, {judged(ratio, 1)}")


def against_the_callback() -> None:
    model, (rows,) = models.one_layer()
    _compare("One-layer step", 31, model, DataLoader(TensorDataset(rows.repeat(300, 1)), len(rows), shuffle=True), 200)
    model, batch = models.many_layers()
    _compare("Step of 100 small layers", 15, model, repeating(*batch), 20)
