"""A graph readout by scatter, over 300 steps.

PyTorch's usual kernel adds a graph's nodes in whatever order they arrive, and training amplifies the rounding. Its
deterministic kernel repeats, but is slow when many nodes meet in one row. This package's repeats and is fast.
"""

import time

import pytorch_lightning as pl
import torch
from fitting import compare, fit
from torch import nn
from torch.utils.data import DataLoader

from lightning_det import Deterministic

STEPS, GRAPHS, NODES, WIDTH = 300, 16, 64_000, 64


class Readout(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, WIDTH), nn.ReLU())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1))
        self.register_buffer("nodes", torch.randn(NODES, 16))
        self.register_buffer("graph_of_node", torch.randint(GRAPHS, (NODES, 1)))
        self.register_buffer("labels", torch.randn(GRAPHS, 1))

    def training_step(self, step):
        # The first step loads and compiles kernels.
        if step == 1:
            self.start = time.perf_counter()
        features = self.encode(self.nodes)
        sums = features.new_zeros(GRAPHS, WIDTH).scatter_add_(0, self.graph_of_node.expand_as(features), features)
        return (self.head(sums) - self.labels).square().mean()

    def on_train_end(self):
        torch.cuda.synchronize()
        self.step_time = (time.perf_counter() - self.start) / (STEPS - 1)

    def train_dataloader(self):
        return DataLoader(range(STEPS), batch_size=None)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def show(title, first, second):
    print(f"{title}: {compare(first, second)}, {second.step_time * 1e3:.1f} ms a step")


if __name__ == "__main__":
    show("Trainer()", *(fit(Readout, deterministic=False) for _ in range(2)))
    show("Trainer(deterministic=True)", *(fit(Readout, deterministic=True) for _ in range(2)))
    show("Deterministic()", *(fit(Readout, callbacks=[Deterministic()]) for _ in range(2)))
