"""``nn.Embedding(max_norm=)`` with thousands of repeated indices.

The layer rescales the rows that it looks up, in place. If the repeats of a row were rescaled in parallel, they would
race, and the row could shrink more than once. Current PyTorch gets this right, and this package keeps its kernel.
"""

import pytorch_lightning as pl
import torch
from fitting import compare, fit
from torch import nn
from torch.utils.data import DataLoader

from lightning_det import Deterministic

USED_ROWS = 3


class Lookup(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(USED_ROWS + 1, 64, max_norm=1.0)
        self.tokens = torch.randint(USED_ROWS, (20, 8000))
        self.norms = []

    def training_step(self, tokens):
        rows = self.table(tokens)
        self.norms.append(rows.detach().norm(dim=1).cpu())
        # This pushes the rows outwards, so each step has to rescale them.
        return -rows.square().sum(1).mean()

    def train_dataloader(self):
        return DataLoader(self.tokens, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def show(title, first, second):
    low, high = torch.cat(first.norms + second.norms).aminmax()
    unused = first.table.weight.detach()[USED_ROWS].norm()
    print(f"{title}: {compare(first, second)}, norms from {low:.5f} to {high:.5f}, {unused:.1f} in the unused row")


if __name__ == "__main__":
    show("Trainer(deterministic=True)", *(fit(Lookup, deterministic=True) for _ in range(2)))
    show("Deterministic()", *(fit(Lookup, callbacks=[Deterministic()]) for _ in range(2)))
