"""A floor for the cost of a step: the calls into libraries that its checks need, and no work of the package's own."""

import random
from contextlib import ExitStack
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from lightning_det import deterministic_mode


class BareCalls(pl.Callback):
    """Reads the generators, and launches an empty kernel where the batch, loss, gradients and state would be hashed.

    The replaced operators enter Python, which hands them straight back to PyTorch's quickest kernels. No tensor is
    listed, checked or read, and nothing is written.
    """

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._done = torch.Event("cuda") if module.device.type == "cuda" else None
        self._mode = ExitStack()
        self._mode.enter_context(deterministic_mode())
        torch.use_deterministic_algorithms(False)

    def on_fit_end(self, *_: Any) -> None:
        self._mode.close()

    def _launch(self, *_: Any) -> None:
        if self._done is not None:
            torch.cuda._sleep(0)
            self._done.record()

    on_train_batch_start = on_before_optimizer_step = on_train_batch_end = _launch

    def on_before_backward(self, *_: Any) -> None:
        random.getstate()
        np.random.get_state(legacy=False)
        torch.get_rng_state()
        if self._done is not None:
            torch.cuda.default_generators[0].get_state()
        self._launch()
