"""The run behind the stored fixtures. Its arithmetic never rounds, so it gives the same bits on any machine.

Never change it: released fixtures are verified against it. `python -m tests.formats.exact_run FOLDER` writes a new one.
"""

import random
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_det import Deterministic
from tests.support.namespace import pl

SAVED_AFTER, BATCHES = 7, 12


class Integers(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        draws = [random.getrandbits(3), np.random.randint(8), torch.randint(8, ()).item(), self.generator.integers(8)]
        return torch.tensor([index, *draws], dtype=torch.float64)


class Exact(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(5, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(5, dtype=torch.float64), persistent=False)
        self.generator, self.totals = torch.Generator().manual_seed(7), []

    def training_step(self, batch):
        self.seen += batch.sum(0)
        mask = torch.randint(2, (5,)) + torch.randint(2, (5,), generator=self.generator)
        loss = (self.weight * mask * (batch + random.getrandbits(1) + np.random.randint(2))).sum()
        self.log("total", batch.sum().float(), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def validation_step(self, batch):
        self.log("largest", (self.weight * batch).max().float(), reduce_fx="max")

    def on_train_epoch_end(self):
        self.totals.append(self.trainer.callback_metrics["total"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.25, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Saves(pl.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.fit_loop.epoch_loop.total_batch_idx + 1 == SAVED_AFTER:
            trainer.save_checkpoint(f"{trainer.default_root_dir}/run.ckpt")


def fit(root, ckpt_path=None):
    pl.seed_everything(1 if ckpt_path is None else 2)
    model, det = Exact(), Deterministic(on_divergence="raise")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=2,
        default_root_dir=root,
        callbacks=[det, Saves()],
        **quiet,
    )
    trainer.fit(model, DataLoader(Integers(), 2, shuffle=True), DataLoader(Integers(), 4), ckpt_path=ckpt_path)
    return model, det.report


if __name__ == "__main__":
    fit(sys.argv[1])
