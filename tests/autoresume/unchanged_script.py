"""A script that never imports the package. Its arguments are the number of ranks and the number of epochs."""

import hashlib
import os
import sys
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.arange(8.0).mul(index).sin() + 0.1 * torch.randn(8)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 8))

    def training_step(self, batch):
        if self.global_rank == 0:
            print("Step", self.global_step, flush=True)
        time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))
        return (self.layers(batch) - batch.cos()).square().mean()

    def validation_step(self, batch):
        self.log("loss", (self.layers(batch) - batch.cos()).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors.values())).hexdigest()[:16]


def main(ranks, epochs, strategy="auto"):
    pl.seed_everything(3)
    for fit in range(2):
        net = Net()
        best = pl.callbacks.ModelCheckpoint(monitor="loss")
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        quiet["logger"] = pl.loggers.CSVLogger(".", version="fixed" if fit else None)
        trainer = pl.Trainer(
            accelerator="cpu", devices=int(ranks), strategy=strategy, max_epochs=int(epochs), callbacks=[best], **quiet
        )
        trainer.fit(net, DataLoader(Noisy(), 4, shuffle=True), DataLoader(Noisy(), 16))
        if trainer.is_global_zero:
            weights = torch.load(best.best_model_path)["state_dict"]
            print("Result", fit, digest(net.state_dict()), digest(weights), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
