"""The hooks that build the loaders."""

import torch

from tests.support.data import validation
from tests.support.namespace import pl
from tests.support.runs import Recipe, train


class SplitsOnFirstUse(pl.LightningDataModule):
    parts = None

    def part(self, number):
        self.parts = self.parts or torch.utils.data.random_split(validation().dataset, [4, 4])
        return torch.utils.data.DataLoader(self.parts[number], 2)

    def train_dataloader(self):
        return self.part(0)

    def val_dataloader(self):
        return self.part(1)


def test_a_resume_requests_the_loaders_in_the_order_of_the_whole_run(tmp_path):
    whole = train(tmp_path, recipe := Recipe(datamodule=SplitsOnFirstUse))
    resumed = train(tmp_path, recipe, "resumed", whole.checkpoints[2])
    assert (resumed.state, resumed.report.status) == (whole.state, "verified")
