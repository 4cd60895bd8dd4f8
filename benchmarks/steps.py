"""A training step inside a real Trainer, with every step fingerprinted."""

from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models
from benchmarks.fitting import FLAG, STOCK, fit, repeating, seconds_a_step
from benchmarks.timing import OURS, Timing, judged, report, take_turns

ON_GPU = {"accelerator": "cuda", "precision": "bf16-mixed"}
JOBS = {
    "ResNet-50, batch 128": (models.resnet50, 20),
    "GPT-2 small, 16 x 1024": (models.gpt2, 6),
}
EAGER_JOBS = JOBS | {"ResNet-50, batch 256": (partial(models.resnet50, 256), 12)}
COMPILED_JOBS = JOBS | {"GPT-2 small without a mask, 16 x 1024": (models.gpt2_without_a_mask, 12)}


def _compare(contenders: list[str], rounds: int, *job: Any, **options: Any) -> dict[str, Timing]:
    return take_turns({name: partial(seconds_a_step, name, *job, **options) for name in contenders}, rounds)


def on_cpu() -> None:
    model, batch = models.resnet18()
    report("ResNet-18 step, batch 32 of 64 x 64", _compare([STOCK, OURS], 15, model, repeating(*batch), 3), 1.10)
    model, (rows,) = models.one_layer()
    tensors = TensorDataset(rows.repeat(300, 1))
    for title, dataset in {"a TensorDataset": tensors, "a dataset that may draw": list(tensors)}.items():
        loader = DataLoader(dataset, len(rows), shuffle=True)
        report(f"One-layer step on {title}", _compare([STOCK, OURS], 31, model, loader, 200), 1.5)


def on_gpu() -> None:
    for title, (build, steps) in EAGER_JOBS.items():
        model, batch = build()
        loader = repeating(*(tensor.cuda() for tensor in batch))
        report(f"{title}, step", _compare([STOCK, OURS, FLAG], 3, model, loader, steps, **ON_GPU), 1.03)
        stock, ours = (_peak_bytes(contender, model, loader) for contender in (STOCK, OURS))
        state = 3 * sum(parameter.nbytes for parameter in model.parameters())
        share = 100 * (ours - stock) / state
        print(f"  extra GPU memory: {share:.3f}% of the weights and optimizer state, {judged(share, 1)}")


def _peak_bytes(contender: str, model: Any, loader: DataLoader) -> int:
    torch.cuda.reset_peak_memory_stats()
    fit(contender, model, loader, max_steps=4, **ON_GPU)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"]


def compiled() -> None:
    for title, (build, steps) in COMPILED_JOBS.items():
        model, batch = build()
        model.net.compile()
        loader = repeating(*(tensor.cuda() for tensor in batch))
        report(f"{title}, compiled step", _compare([STOCK, OURS], 3, model, loader, steps, **ON_GPU), 1.05)
