"""A small fit with `autoresume`, for tests within one process."""

import hashlib
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_det import Deterministic
from lightning_det.autoresume import configuration, folder
from tests.support.namespace import pl

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Killed(Exception):
    pass


class Net(pl.LightningModule):
    """Its validation loss is lowest in the second epoch."""

    def __init__(self, rate=0.05, dropout=0.2, scale=1.0, note=None):
        super().__init__()
        self.save_hyperparameters("scale", "note")
        self.rate = rate
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 4))

    def training_step(self, batch):
        return (self.layers(batch) - self.hparams.scale * batch.sin()).square().mean()

    def validation_step(self, batch):
        self.log("loss", abs(self.current_epoch - 1) + 1e-3 * self.layers(batch).square().mean())

    def test_step(self, batch):
        self.log("tested", self.layers(batch).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.rate)


class AtStep(pl.Callback):
    """Calls a function with the trainer as a step begins, and lists the steps in a place that no checkpoint holds."""

    def __init__(self, step=None, action=None):
        steps = []
        self.steps = lambda: steps
        self.act = lambda trainer: trainer.global_step == step and action(trainer)

    def on_train_batch_start(self, trainer, *_):
        self.act(trainer)
        self.steps().append(trainer.global_step)


def kill(_):
    raise Killed


def loader(seed=0):
    """An epoch has 5 steps."""
    return DataLoader(torch.randn(20, 4, generator=torch.Generator().manual_seed(seed)), 4, shuffle=True)


def digest(module):
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in module.state_dict().values())).hexdigest()


def start_again(seed=1):
    """As a new process would begin."""
    folder._folders.clear()
    configuration._code_of_script = lambda: None  # under `python -m pytest`, a test's children have no main script
    pl.seed_everything(seed, verbose=False)


@dataclass
class Fitted:
    trainer: pl.Trainer
    weights: str
    steps: list[int]
    report: object


def fit(root, *callbacks, at=(), every=3, net=None, data=0, ckpt_path=None, options=None, **arguments):
    """`at` has the arguments of `AtStep`. The job's folder is `root / "job"`."""
    det = Deterministic(**{"autoresume": root / "job", "autoresume_every": every} | (options or {}))
    hook = AtStep(*at)
    net = net or Net()
    has_saver = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    usual = {"max_epochs": 4, "logger": False, "enable_checkpointing": has_saver, "default_root_dir": root}
    trainer = pl.Trainer(callbacks=[hook, det, *callbacks], **QUIET | usual | arguments)
    trainer.fit(net, loader(data), loader(1), ckpt_path=ckpt_path)
    return Fitted(trainer, digest(net), hook.steps(), det.report)


def started(root, *callbacks, **arguments):
    start_again()
    return fit(root, *callbacks, **arguments)


def checkpoints(root, fit=0):
    return sorted((root / "job" / f"fit-{fit}").glob("*.ckpt"))


def contents(root):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in root.rglob("*")}
