"""Dropout on the CPU against dropout on a GPU.

PyTorch draws a CPU mask from the host generator and a GPU mask from the CUDA generator. So one seed gives other masks,
and every later draw on the host differs too. With portable dropout only rounding separates the two runs.
"""

import pytorch_lightning as pl
import torch
from fitting import compare, fit
from torch import nn
from torch.utils.data import DataLoader

from lightning_det import Deterministic


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(16, 64), nn.Sigmoid(), nn.Dropout(0.5))
        self.head = nn.Linear(64, 1)
        self.points = torch.randn(640, 16)
        self.masks = []

    def training_step(self, x):
        hidden = self.hidden(x)
        self.masks.append((hidden != 0).cpu())
        return (self.head(hidden)[:, 0] - x.sum(1).sin()).square().mean()

    def on_train_end(self):
        self.host_state = torch.get_rng_state()

    def train_dataloader(self):
        return DataLoader(self.points, batch_size=32)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


def show(title, on_cpu, on_gpu):
    masks = "equal" if torch.equal(torch.stack(on_cpu.masks), torch.stack(on_gpu.masks)) else "other"
    state = "equal" if torch.equal(on_cpu.host_state, on_gpu.host_state) else "other"
    print(f"{title}: {masks} masks, {state} host generator, {compare(on_cpu, on_gpu)}")


if __name__ == "__main__":
    devices = ("cpu", "cuda")
    show("Trainer(deterministic=True)", *(fit(Regressor, device, deterministic=True) for device in devices))
    show(
        "Deterministic(portable_dropout=True)",
        *(fit(Regressor, device, callbacks=[Deterministic(portable_dropout=True)]) for device in devices),
    )
