"""Runs stock Lightning, and says in plain words when it no longer does what the package relies on."""

from functools import wraps

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.namespace import pl

# Where Lightning lacks these, reading, setting or overriding them does nothing.
_SINCE_2_6 = {
    "_broadcast_sigterm_tensor",
    "_defer_save_until_validation",
    "_resuming_from_checkpoint",
    "_val_check_time_interval",
}
NOT_YET_IN_LIGHTNING = _SINCE_2_6 if pl.__version__.startswith("2.5.") else set()
BATCHES = 3


def assumes(file, claim):
    """`file` lies in `lightning_det/trainer/internals`, and `claim` is what it takes for granted."""

    def decorate(test):
        @wraps(test)
        def checked(*arguments, **options):
            try:
                test(*arguments, **options)
            except Exception as error:
                pytest.fail(
                    f"In Lightning {pl.__version__} it is no longer true that {claim}. "
                    f"lightning_det/trainer/internals/{file} relies on that.\n{type(error).__name__}: {error}"
                )

        return checked

    return decorate


class Journal(pl.LightningModule):
    """Lists the hooks that are called. Each keyword names a hook, and gives a function to call with the module."""

    def __init__(self, **actions):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.calls = []
        for hook in {*_JOURNALLED, *actions}:
            setattr(self, hook, self._noting(hook, getattr(self, hook), actions.get(hook)))

    def _noting(self, hook, method, action):
        @wraps(method)
        def noted(*arguments, **options):
            self.calls.append(hook)
            if action:
                action(self)
            return method(*arguments, **options)

        return noted

    def training_step(self, batch):
        loss = self.weight * batch.sum()
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("val", batch.sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(torch.arange(float(BATCHES)))

    def val_dataloader(self):
        return DataLoader(torch.arange(2.0))


_JOURNALLED = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


def build(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = quiet | {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in options.get("callbacks", ()))
    return pl.Trainer(default_root_dir=folder, enable_checkpointing=saves, **defaults | options)


def fit(folder, module, ckpt_path=None, **options):
    trainer = build(folder, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def note_calls(calls, target, *methods):
    """The methods still run."""

    def noting(name, method):
        def noted(*arguments, **options):
            calls.append(name)
            return method(*arguments, **options)

        return noted

    for name in methods:
        setattr(target, name, noting(name, getattr(target, name)))
