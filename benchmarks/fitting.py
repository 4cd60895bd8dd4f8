"""Short fits in a real Trainer, each timed from inside once it has warmed up."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.bare_calls import BareCalls
from benchmarks.timing import OURS
from lightning_det import Deterministic, deterministic_mode

STOCK, FLAG = "Trainer()", "Trainer(deterministic=True)"
BARE = "the bare calls"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
ON_GPU = {"accelerator": "cuda", "precision": "bf16-mixed"}
WARM_UP_STEPS = 4


def quieten() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", "(?!lightning_det)")


class Learner(pl.LightningModule):
    # On a GPU.
    precision = "bf16-mixed"

    def __init__(self, net: nn.Module, loss: Callable[..., Tensor], optimizer: Any = torch.optim.AdamW) -> None:
        super().__init__()
        self.net, self.loss, self.optimizer_class = net, loss, optimizer

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(self.net, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_class(self.parameters(), lr=1e-5)


def repeating(*batch: Tensor, steps: int = 1000) -> DataLoader:
    """A batch that is ready, so that loading hides no cost."""
    return DataLoader([batch] * steps, batch_size=None)


class StaysOnTheGpu(SingleDeviceStrategy):
    """Moving a large model and its optimizer to the host after each fit would take longer than the fit."""

    def __init__(self) -> None:
        super().__init__("cuda:0")

    def teardown(self) -> None:
        self.optimizers = []


class Stopwatch(pl.Callback):
    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if trainer.global_step in (WARM_UP_STEPS, trainer.max_steps):
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.readings.append(time.perf_counter())


def fit(contender: str, model: pl.LightningModule, loader: DataLoader, ckpt_path: Any = None, **options: Any) -> Any:
    """Leaves PyTorch's flags and kernels as it found them, for the next contender."""
    pl.seed_everything(0, verbose=False)
    stock_kernels = deterministic_mode(kernels=False, fill_uninitialized_memory=True)
    with tempfile.TemporaryDirectory() as root, nullcontext() if contender == STOCK else stock_kernels:
        options = {"accelerator": "cpu", "devices": 1, "default_root_dir": root, "callbacks": [], **QUIET, **options}
        if options["accelerator"] == "cuda":
            options.setdefault("strategy", StaysOnTheGpu())
        if contender == OURS:
            options["callbacks"] = [*options["callbacks"], Deterministic()]
        elif contender == BARE:
            options["callbacks"] = [*options["callbacks"], BareCalls()]
        elif contender == FLAG:
            torch.backends.cudnn.deterministic, options["deterministic"] = False, True
        trainer = pl.Trainer(**options)
        trainer.fit(model, loader, ckpt_path=ckpt_path)
    return trainer


def seconds_a_step(contender: str, model: pl.LightningModule, loader: DataLoader, steps: int, **options: Any) -> float:
    watch = Stopwatch()
    fit(contender, model, loader, max_steps=WARM_UP_STEPS + steps, callbacks=[watch], **options)
    start, end = watch.readings
    return (end - start) / steps
