"""Beside the tensors: the position, the epochs' ends, the validations and the optimizers' settings."""

from functools import partial

import pytest
import torch

from lightning_det.cli import main
from tests.core.test_divergence import diverge
from tests.support.data import validation
from tests.support.faults import STEP, edit_checkpoint
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, SaveIn, train


class Silent(Model):
    """Its validations leave no metric, and change nothing."""

    def validation_step(self, batch):
        pass


def validated(**trainer):
    return Recipe(Silent, val=validation, trainer={"val_check_interval": 2, "max_epochs": 2} | trainer)


@pytest.mark.parametrize(
    ("change", "source", "line"),
    [
        ({"val_check_interval": 4}, 0, "Only the recorded run has the validation here."),
        ({"val_check_interval": 4}, 1, "Only the recorded run has the validation here."),
        ({"val_check_interval": 1}, 1, "Only this run has the validation here."),
        ({"limit_val_batches": 1}, 1, "Differs:  validation (batches)"),
    ],
    ids=["missing", "due at the checkpoint", "added", "shorter"],
)
def test_other_validations_are_a_difference(tmp_path, change, source, line):
    whole = train(tmp_path, validated())
    assert train(tmp_path, validated(), "same", whole.checkpoints[source]).report.status == "verified"
    with pytest.warns(UserWarning, match="training itself is unchanged"):
        run = train(tmp_path, validated(**change), "other", whole.checkpoints[source])
    assert (run.report.status, run.report.divergence.kind, run.weights) == ("diverged", "validation", whole.weights)
    assert line in str(run.report.divergence)


def test_diff_shows_a_validation_that_one_run_lacks(tmp_path, capsys):
    for name, interval in {"a": 2, "b": 2, "c": 4}.items():
        train(tmp_path / name, validated(val_check_interval=interval, max_epochs=1))
    assert [main(["diff", str(tmp_path / "a"), str(tmp_path / other)]) for other in "bc"] == [0, 1]
    assert "the validation at step 2" in capsys.readouterr().out


@pytest.mark.parametrize(("was", "now", "whose"), [(4, 3, "this run"), (3, 4, "the recorded run")])
def test_an_epoch_that_ends_elsewhere_is_a_difference(tmp_path, was, now, whose):
    source = train(tmp_path, Recipe(), limit_train_batches=was).checkpoints[1]
    error = diverge(tmp_path, Recipe(trainer={"limit_train_batches": now}), source).report.divergence
    assert (error.kind, error.batch_idx) == ("position", 2)
    assert f"Only {whose} has the end of an epoch here." in str(error)


def test_another_step_count_is_a_difference(tmp_path):
    def miscount(saved):
        progress = saved["lightning_det"]["ranks"][0]["now"]["position"]["progress"]
        progress["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]["completed"] += 1

    source = edit_checkpoint(train(tmp_path, Recipe()).checkpoints[2], miscount)
    error = diverge(tmp_path, Recipe(), source).report.divergence
    assert (error.kind, error.names, error.step) == ("position", ["step"], 4)
    assert "The recorded run was at step 3 (epoch 0, batch 3)." in str(error)


class Stops(pl.Callback):
    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = trainer.global_step == 5


@pytest.mark.parametrize("stopped", ["recorded", "resumed"])
def test_the_validation_and_epoch_end_that_a_stop_adds_are_no_difference(tmp_path, stopped):
    recipes = {name: Recipe(val=validation) for name in ("recorded", "resumed")}
    recipes[stopped].callbacks = lambda: [Stops()]
    source = train(tmp_path, recipes["recorded"]).checkpoints[1]
    report = train(tmp_path, recipes["resumed"], "resumed", source).report
    assert (report.status, report.verified_steps) == ("verified", 3)


def test_a_step_that_is_recorded_after_its_own_checkpoint_is_no_difference(tmp_path):
    recipe = Recipe(val=validation, callbacks=lambda: [SaveIn("on_train_batch_end")], save=None)
    checkpoints = train(tmp_path, recipe, max_epochs=2).checkpoints
    reports = [train(tmp_path, recipe, "resumed", checkpoints[at], max_epochs=2).report for at in (3, 7)]
    assert [(report.status, report.verified_steps) for report in reports] == [("verified", 4), ("restored", 0)]


class Sets(Model):
    def __init__(self, key, value):
        super().__init__()
        self.setting = {key: value}

    def configure_optimizers(self):
        return torch.optim.Adam([{"params": self.parameters(), "clip": torch.ones(())}], 0.01)

    def on_train_batch_start(self, *arguments):
        if self.global_step == STEP:
            self.trainer.optimizers[0].param_groups[0].update(self.setting)


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [("betas", (0.9, 0.99), "betas"), ("eps", 1e-7, "eps"), ("clip", torch.zeros(()), "clip[0]")],
)
def test_each_hyperparameter_is_compared(tmp_path, key, value, name):
    unchanged = Recipe(partial(Sets, "betas", [0.9, 0.999]))
    source = train(tmp_path, unchanged, max_epochs=2).checkpoints[2]
    assert train(tmp_path, unchanged, "same", source, max_epochs=2).report.status == "verified"
    error = diverge(tmp_path, Recipe(partial(Sets, key, value)), source).report.divergence
    assert (error.step, error.kind, error.names) == (STEP, "hyperparameter", [f"optimizers[0].{name}"])


def test_an_altered_hyperparameter_is_caught_without_any_recorded_step(tmp_path):
    source = train(tmp_path, Recipe(), max_steps=3).checkpoints[-1]
    edit_checkpoint(source, lambda saved: saved["optimizer_states"][0]["param_groups"][0].update(weight_decay=0.1))
    error = diverge(tmp_path, Recipe(), source).report.divergence
    assert (error.check, error.names) == ("restore", ["optimizers[0].weight_decay"])
