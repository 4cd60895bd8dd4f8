"""Data that hooks build on from epoch to epoch, and loaders that a hook returns inside an iterator."""

import random
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.data.test_loaders import seeded
from tests.support.data import BATCH, ROWS, Rows, Stream, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import AT_EPOCH_END, AT_VALIDATION_END, EVERY_STEP, Recipe, assert_resumes, train
from tests.trainer.test_stops import assert_extends, saved_after


class Listed(Dataset):
    def __init__(self):
        self.shards, self.generator = [SimpleNamespace(number=n) for n in range(ROWS)], random.Random(1)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return Rows()[self.shards[index].number]

    def shuffled(self):
        self.generator.shuffle(self.shards)
        return self


class Streamed(Listed, Stream):
    def __iter__(self):
        return map(self.__getitem__, range(ROWS))


def reloading(make, gives):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.held = make()

        def train_dataloader(self):
            return gives(self.held)

    return Recipe(datamodule=Data, trainer={"reload_dataloaders_every_n_epochs": 1})


def shuffle_in_place(rows):
    random.shuffle(rows)
    return DataLoader(rows, BATCH)


class ShufflesItsData(Model):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shuffled()


RECIPES = {
    "a list shuffled in place": reloading(lambda: list(Rows()), shuffle_in_place),
    "a dataset that shuffles itself": reloading(Listed, lambda dataset: DataLoader(dataset.shuffled(), BATCH)),
    "a stream that shuffles itself": reloading(Streamed, lambda dataset: DataLoader(dataset.shuffled(), BATCH)),
    "islice": reloading(lambda: DataLoader(Rows(), BATCH, True, generator=seeded()), lambda loader: islice(loader, 4)),
    "a hook draws from the dataset's generator": Recipe(ShufflesItsData, lambda: DataLoader(Listed(), BATCH)),
}


@pytest.mark.parametrize(
    "save", [EVERY_STEP, pytest.param(AT_EPOCH_END, marks=pytest.mark.slow)], ids=["step", "epoch"]
)
@pytest.mark.parametrize("name", RECIPES)
def test_resumes(tmp_path, name, save):
    assert_resumes(tmp_path, replace(RECIPES[name], save=save), every=4 if save is EVERY_STEP else 1)


def test_a_generator_that_a_hook_draws_from_goes_on_after_a_save_past_the_fit(tmp_path):
    recipe = replace(RECIPES["a hook draws from the dataset's generator"], save=None)
    assert_extends(tmp_path, recipe, saved_after(train(tmp_path, recipe, "short", max_epochs=2)))


@pytest.mark.parametrize("model_draws", [False, True])
def test_a_generator_that_the_module_holds_too_is_not_restored_as_a_validation_had_it(tmp_path, model_draws):
    class HoldsItsData(Model):
        def setup(self, stage):
            self.rows, self.order = Rows(), seeded()

        def loss(self, batch):
            return super().loss(batch + torch.rand((), generator=self.order) if model_draws else batch)

        def train_dataloader(self):
            return DataLoader(self.rows, BATCH, shuffle=True, generator=self.order)

    assert_resumes(tmp_path, Recipe(HoldsItsData, None, validation, save=AT_VALIDATION_END))


def test_a_shard_that_each_request_loads_stays_out_of_the_checkpoint(tmp_path):
    def load_shard(dataset):
        dataset.shard = torch.zeros(10**6)
        return DataLoader(dataset, BATCH)

    whole = assert_resumes(tmp_path, replace(reloading(Listed, load_shard), save=AT_EPOCH_END))
    assert whole.checkpoints[-1].stat().st_size < 200_000


def test_a_data_module_that_saves_its_order_is_left_to_restore_it(tmp_path):
    class Careful(pl.LightningDataModule):
        def setup(self, stage):
            self.rows, self.shuffled_in = list(Rows()), None

        def train_dataloader(self):
            if self.shuffled_in != self.trainer.current_epoch:
                self.shuffled_in = self.trainer.current_epoch
                random.shuffle(self.rows)
            return DataLoader(self.rows, BATCH)

        def state_dict(self):
            return {"rows": self.rows, "shuffled_in": self.shuffled_in}

        def load_state_dict(self, state):
            vars(self).update(state)

    assert_resumes(tmp_path, replace(RECIPES["islice"], datamodule=Careful), every=4)


def test_work_that_only_the_first_request_does_is_done_again_in_a_resume(tmp_path):
    def unpack_once(dataset):
        if not hasattr(dataset, "is_unpacked"):
            dataset.is_unpacked = True
            unpacked.append(dataset)
        assert dataset in unpacked
        return DataLoader(dataset.shuffled(), BATCH)

    unpacked = []
    assert_resumes(tmp_path, replace(reloading(Listed, unpack_once), save=AT_EPOCH_END))
