"""A model that keeps a journal of all it is asked to do, with hashes that owe nothing to the package."""

import functools
import hashlib

import torch
from torch import nn

from tests.support.data import WIDTH
from tests.support.namespace import pl


def sha(value):
    if isinstance(value, torch.Tensor):
        dense = getattr(value, "_local_tensor", value).detach().to_dense().cpu()
        return hashlib.sha1(dense.contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()[:12]
    if isinstance(value, dict):
        return sha(sorted((str(key), sha(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return hashlib.sha1(repr([sha(item) for item in value]).encode()).hexdigest()[:12]
    return repr(value)


def rows_of(batch):
    if isinstance(batch, torch.Tensor):
        return batch.reshape(-1, WIDTH)
    parts = batch.values() if isinstance(batch, dict) else batch
    return torch.cat([rows_of(part) for part in parts if isinstance(part, torch.Tensor | list | dict)])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(WIDTH, 37), nn.BatchNorm1d(37), nn.Dropout(0.25)
        self.last = nn.Linear(37, 1)
        # The tests' own records are no state of the program, and a function hides them from the package.
        self.notes = functools.partial(dict, journal=[], seen=[])

    @property
    def journal(self):
        return self.notes()["journal"]

    @property
    def seen(self):
        return self.notes()["seen"]

    def forward(self, rows):
        return self.last(self.drop(self.norm(self.first(rows))).tanh())

    def loss(self, batch):
        rows = rows_of(batch)
        return (self(rows) - rows[:, 1:2].square()).square().mean()

    def note(self, event, *values):
        if not self.trainer.sanity_checking:
            rates = [float(group["lr"]) for each in self.trainer.optimizers for group in each.param_groups]
            self.journal.append((event, self.current_epoch, self.global_step, rates, *map(sha, values)))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.seen.append((self.current_epoch, batch))
        self.log("loss", loss, on_epoch=True, batch_size=1)
        self.note(f"training_step {batch_idx}", loss, self.training)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        self.log("val", loss, batch_size=1, sync_dist=True)
        self.note(f"validation_step {batch_idx}", loss, self.training)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def on_train_epoch_start(self):
        self.note("on_train_epoch_start")

    def on_train_batch_start(self, batch, batch_idx):
        self.note(f"on_train_batch_start {batch_idx}")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(f"on_train_batch_end {batch_idx}", outputs)

    def on_validation_epoch_end(self):
        self.note("on_validation_epoch_end")

    def on_validation_end(self):
        self.note("on_validation_end", dict(self.trainer.callback_metrics))

    def on_train_epoch_end(self):
        self.note("on_train_epoch_end", dict(self.trainer.callback_metrics))

    def on_train_end(self):
        self.note("on_train_end")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["journal_length"] = len(self.journal)

    def on_load_checkpoint(self, checkpoint):
        self.skipped = checkpoint.get("journal_length")


class JournalLogger(pl.loggers.Logger):
    name, version = "journal", 0

    def __init__(self, journal):
        super().__init__()
        self.journal = journal

    def log_hyperparams(self, *arguments, **options):
        pass

    def log_metrics(self, metrics, step=None):
        if "lightning_det/verified_steps" not in metrics:  # a resume's verdict
            self.journal.append(("logged", step, sorted(metrics.items())))
