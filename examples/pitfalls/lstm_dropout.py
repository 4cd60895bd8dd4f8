"""An LSTM with dropout, across runs and across a resume.

cuDNN keeps an RNN's dropout state outside the CUDA generator. Seeding resets it, so whole runs repeat. No checkpoint
holds it, so a resumed run differs even if the generators are restored.
"""

import tempfile

import pytorch_lightning as pl
import torch
from fitting import compare, fit
from torch import nn
from torch.utils.data import DataLoader

from lightning_det import Deterministic


class Forecaster(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, num_layers=3, dropout=0.5, batch_first=True)
        self.sequences = torch.randn(64, 20, 8).cumsum(1).sin()

    def training_step(self, x):
        return (self.lstm(x[:, :-1])[0] - x[:, 1:]).square().mean()

    def train_dataloader(self):
        return DataLoader(self.sequences, batch_size=16)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class SaveGenerators(pl.Callback):
    """The usual remedy, which is not enough here."""

    def state_dict(self):
        return {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["cpu"])
        torch.cuda.set_rng_state(state["cuda"])


def show(title, make_callback):
    with tempfile.TemporaryDirectory() as folder:

        def run(name, ckpt_path=None):
            saver = pl.callbacks.ModelCheckpoint(f"{folder}/{name}", "{epoch}", save_top_k=-1)
            options = {"max_epochs": 4, "enable_checkpointing": True, "deterministic": True}
            return fit(Forecaster, ckpt_path=ckpt_path, callbacks=[saver, make_callback(folder)], **options)

        whole, again, resumed = run("whole"), run("again"), run("resumed", f"{folder}/whole/epoch=1.ckpt")
    print(f"{title}, a second run: {compare(whole, again)}")
    print(f"{title}, a resumed run: {compare(whole, resumed)}")


if __name__ == "__main__":
    show("Saved generators", lambda folder: SaveGenerators())
    show("Deterministic()", lambda folder: Deterministic(ledger_dir=f"{folder}/ledger"))
