"""A training step inside a real Trainer, with every step fingerprinted."""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader, TensorDataset, default_collate

from benchmarks import models, zoo
from benchmarks.fitting import BARE, ON_GPU, STOCK, repeating, seconds_a_step
from benchmarks.timing import OURS, Timing, report, take_turns

# How each is built, the steps of a turn, and its target.
COMPILED_JOBS = {"ResNet-50": (partial(zoo.build, "ResNet-50"), 20, 1.05), "GPT-2 small": (models.gpt2, 8, 1.10)}


def _compare(contenders: list[str], rounds: int, *job: Any, **options: Any) -> dict[str, Timing]:
    return take_turns({name: partial(seconds_a_step, name, *job, **options) for name in contenders}, rounds)


def on_cpu() -> None:
    model, batch = models.resnet18()
    report("ResNet-18 step, batch 32 of 64 x 64", _compare([STOCK, OURS], 15, model, repeating(*batch), 3), 1.10)
    model, (rows,) = models.one_layer()
    tensors = TensorDataset(rows.repeat(300, 1))
    collates = {"a TensorDataset": default_collate, "a dataset that may draw": partial(default_collate)}
    for title, collate in collates.items():
        loader = DataLoader(tensors, len(rows), shuffle=True, collate_fn=collate)
        report(f"One-layer step on {title}", _compare([STOCK, BARE, OURS], 31, model, loader, 200), 1.4)


def compiled_job(title: str) -> models.Job:
    model, batch = COMPILED_JOBS[title][0]()
    model.net.compile()
    return model, tuple(tensor.cuda() for tensor in batch)


def compiled() -> None:
    for title, (_, steps, target) in COMPILED_JOBS.items():
        model, batch = compiled_job(title)
        loader = repeating(*batch)
        report(f"{title}, compiled step", _compare([STOCK, OURS], 3, model, loader, steps, **ON_GPU), target)
