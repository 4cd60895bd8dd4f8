"""The hooks that build the loaders."""

import torch

from tests.support.data import Stream, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import Recipe, train


class SeedsByRank(Model):
    def train_dataloader(self):
        torch.manual_seed(self.global_rank)
        return torch.utils.data.DataLoader(Stream(), 4)


def rows_seen(root):
    run = train(root, Recipe(SeedsByRank, None, save=None), devices=2, strategy="ddp", max_epochs=1)
    return {tuple(row.tolist()) for _, batch in run.model.seen for row in batch}


def test_a_seed_by_rank_outlasts_the_hook(tmp_path):
    first, second = on_ranks(rows_seen, tmp_path, ranks=2)
    assert first and first.isdisjoint(second)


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
