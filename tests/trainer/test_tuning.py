"""The Tuner and the finder callbacks run fits of their own before the real one."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.data import Rows
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, assert_same_ending, prepare, train


class Tunable(Model):
    lr, batch_size = 0.01, 2

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(Rows(32), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(8), self.batch_size)


SEARCHES = {
    "lr_find": ("LearningRateFinder", {"min_lr": 1e-4, "max_lr": 0.1, "early_stop_threshold": None}),
    "scale_batch_size": ("BatchSizeFinder", {"max_trials": 2, "steps_per_trial": 1}),
}


def assert_tuned_run_resumes(whole, resumed):
    assert (whole.model.lr, whole.model.batch_size) != (Tunable.lr, Tunable.batch_size)
    assert_same_ending(whole, resumed)
    assert resumed.report.status == "verified"


@pytest.mark.parametrize("method", SEARCHES)
def test_a_fit_after_the_tuner_resumes(tmp_path, method):
    whole = prepare(tmp_path, Recipe(Tunable, None), "whole")
    getattr(pl.tuner.Tuner(whole.trainer), method)(whole.model, **SEARCHES[method][1])
    whole.fit()
    resumed = prepare(tmp_path, Recipe(Tunable, None), "resumed", whole.checkpoints[-5])
    resumed.model.batch_size = whole.model.batch_size
    resumed.fit()
    assert_tuned_run_resumes(whole, resumed)


@pytest.mark.parametrize("method", SEARCHES)
def test_a_fit_with_a_finder_resumes_without_a_new_search(tmp_path, method):
    name, options = SEARCHES[method]
    recipe = Recipe(Tunable, None, callbacks=lambda: [getattr(pl.callbacks, name)(**options)])
    whole = train(tmp_path, recipe)
    assert_tuned_run_resumes(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[-5]))
