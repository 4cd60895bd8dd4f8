"""Predicts the price of a house, until one of the 4,096 turns the loss into NaN. Its area was entered as -1.

python train.py
lightning-det replay run --step 29 -- python train.py
"""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_det import Deterministic


def houses() -> TensorDataset:
    area, age = torch.rand(4096) * 200 + 30, torch.rand(4096)
    price = area.log() - age + torch.randn(4096) / 10
    area[1234] = -1
    return TensorDataset(area, age, price)


class Features(nn.Module):
    def forward(self, area: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
        size = area.log()
        return torch.stack([size, age], dim=1)


class Prices(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.features = Features()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        area, age, price = batch
        return nn.functional.mse_loss(self.net(self.features(area, age))[:, 0], price)

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], batch: list[torch.Tensor], batch_idx: int) -> None:
        if outputs["loss"].isnan():
            print(f"The loss is NaN at step {self.global_step - 1}.")
            self.trainer.should_stop = True

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


if __name__ == "__main__":
    pl.seed_everything(42)
    saver = pl.callbacks.ModelCheckpoint("run", "{step}", every_n_train_steps=20, save_top_k=-1)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        default_root_dir="run",
        callbacks=[Deterministic(), saver],
        enable_progress_bar=False,
    )
    trainer.fit(Prices(), DataLoader(houses(), batch_size=8, shuffle=True))
