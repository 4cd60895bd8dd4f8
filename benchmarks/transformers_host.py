"""What `attach` adds to a step of Hugging Face's Trainer, against what the callback adds to a step of Lightning's."""

import tempfile
import time
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models
from benchmarks.fitting import STOCK, WARM_UP_STEPS, Learner, seconds_a_step
from benchmarks.timing import OURS, judged, report, take_turns
from lightning_det import attach, deterministic_mode

PLAIN = "transformers.Trainer"
ATTACHED = "attach"


class _WithLoss(nn.Module):
    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner

    def forward(self, batch: list[torch.Tensor]) -> tuple[torch.Tensor]:
        return (self.learner.training_step(batch),)


def _collate(rows: list[tuple[torch.Tensor, ...]]) -> dict[str, object]:
    return {"batch": torch.utils.data.default_collate(rows)}


def seconds_in_trainer(contender: str, model: Learner, loader: DataLoader, steps: int) -> float:
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=WARM_UP_STEPS + steps + 1,
            per_device_train_batch_size=loader.batch_size,
            save_strategy="no",
            remove_unused_columns=False,
            max_grad_norm=0,
            use_cpu=True,
            disable_tqdm=True,
        )
        parts = {"callbacks": [Clock()], "optimizers": (model.configure_optimizers(), None)}
        trainer = transformers.Trainer(_WithLoss(model), settings, _collate, loader.dataset, **parts)
        trainer.remove_callback(transformers.PrinterCallback)
        if contender == PLAIN:
            trainer.train()
        else:
            with deterministic_mode():  # undoes the set-up afterwards
                attach(trainer)
                trainer.train()
    return (times[-1] - times[WARM_UP_STEPS]) / steps


def _compare(title: str, rounds: int, model: Learner, batch: tuple[torch.Tensor, ...], steps: int) -> None:
    """Both hosts shuffle, and collate with a function that may draw."""
    data = TensorDataset(*(torch.cat([part] * (steps + 100)) for part in batch))
    collate = partial(torch.utils.data.default_collate)
    job = (model, DataLoader(data, len(batch[0]), shuffle=True, collate_fn=collate), steps)
    measures = {name: partial(seconds_a_step, name, *job) for name in (STOCK, OURS)}
    measures |= {name: partial(seconds_in_trainer, name, *job) for name in (PLAIN, ATTACHED)}
    timings = take_turns(measures, rounds)
    report(title, timings)
    by_callback = timings[OURS].median - timings[STOCK].median
    by_attach = timings[ATTACHED].median - timings[PLAIN].median
    print(f"  The callback adds {by_callback * 1e3:.3f} ms, and attach {by_attach * 1e3:.3f} ms.")
    print(f"  That is {by_attach / by_callback:.2f} times as much, {judged(by_attach / by_callback, 1)}")


def against_the_callback() -> None:
    _compare("One-layer step", 21, *models.one_layer(), 200)
    _compare("Step of 100 small layers", 11, *models.many_layers(), 20)
