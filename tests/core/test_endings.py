"""What no step's record shows: the state after the closing hooks, and the models that callbacks hold."""

import copy
import gc
import json
import weakref
from functools import partial

import pytest
import torch

from lightning_det.cli import main
from tests.core.test_divergence import diverge
from tests.support.faults import edit_checkpoint, flip_bit
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, train


class ChangesLast(Model):
    def __init__(self, hook):
        super().__init__()
        setattr(self, hook, self.strike)

    def strike(self):
        if self.global_step == 12:
            flip_bit(self.last.bias)


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_a_change_after_the_last_step_is_caught(tmp_path, hook):
    source = train(tmp_path, Recipe()).checkpoints[2]
    run = diverge(tmp_path, Recipe(partial(ChangesLast, hook)), source)
    error = run.report.divergence
    assert (error.check, error.kind, error.names, run.report.verified_steps) == ("replay", "param", ["last.bias"], 9)
    assert "at the end of training, after 12 steps, on rank 0" in str(error)


def test_diff_shows_a_change_after_the_last_step(tmp_path, capsys):
    train(tmp_path / "a", Recipe())
    train(tmp_path / "b", Recipe(partial(ChangesLast, "on_train_end")))
    capsys.readouterr()
    assert main(["diff", "--json", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    found = json.loads(capsys.readouterr().out)["difference"]
    assert (found["end"], found["names"]) == (True, ["last.bias"])


@pytest.mark.parametrize(
    ("epochs", "ending"),
    [(2, "this run ended before the recorded one did"), (3, "(steps 3-11)"), (4, "and this one goes on")],
)
def test_another_length_is_said_and_raises_no_alarm(tmp_path, epochs, ending):
    recipe = Recipe(partial(ChangesLast, "on_train_end"))
    report = train(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[2], max_epochs=epochs).report
    assert report.status == "verified"
    assert report.reason.endswith(ending)


class Averages(pl.Callback):
    def __init__(self, share=0.5):
        self.share = share

    def setup(self, trainer, module, stage):
        self.layer = copy.deepcopy(module.last)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *arguments):
        self.layer.weight.lerp_(module.last.weight, self.share)


class SavesAverage(Averages):
    def state_dict(self):
        return self.layer.state_dict()

    def load_state_dict(self, state):
        self.layer.load_state_dict(state)


def holding(kind, *arguments):
    return Recipe(callbacks=lambda: [kind(*arguments)])


def assert_only_warns(root, recipe, source, check, name):
    with pytest.warns(UserWarning, match=f"callback of {name}"):
        report = train(root, recipe, "resumed", source).report
    assert (report.status, report.divergence.check, report.verified_steps) == ("diverged", check, 9)


def test_a_callbacks_model_that_is_saved_verifies_and_may_come_or_go(tmp_path):
    source = train(tmp_path, holding(SavesAverage)).checkpoints[2]
    for number, recipe in enumerate([holding(SavesAverage), Recipe(), holding(Averages)]):
        assert train(tmp_path, recipe, f"resumed{number}", source).report.status == "verified"


def test_a_callbacks_model_comes_back_without_a_state_dict(tmp_path):
    source = train(tmp_path, holding(Averages)).checkpoints[2]
    assert train(tmp_path, holding(Averages), "resumed", source).report.status == "verified"


def test_a_callbacks_model_that_is_not_saved_is_named(tmp_path):
    source = train(tmp_path, Recipe(callbacks=lambda: [Averages()], options={"ignore": ["Averages.layer"]}))
    assert_only_warns(tmp_path, holding(Averages), source.checkpoints[2], "restore", "Averages.layer")


def test_a_callbacks_changed_setting_shows_at_the_end(tmp_path):
    source = train(tmp_path, holding(SavesAverage)).checkpoints[2]
    assert_only_warns(tmp_path, holding(SavesAverage, 0.25), source, "replay", "SavesAverage.layer")


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="new in Lightning 2.6")
def test_altered_averaged_weights_are_caught_before_the_first_step(tmp_path):
    recipe = holding(pl.callbacks.EMAWeightAveraging)
    source = train(tmp_path, recipe).checkpoints[2]
    edit_checkpoint(source, lambda saved: flip_bit(saved["state_dict"]["last.bias"], 20))
    recipe.options = {"on_divergence": "raise"}
    run = diverge(tmp_path, recipe, source)
    assert (run.report.divergence.names, run.model.seen) == (["EMAWeightAveraging._average_model"], [])


class Normalized(Model):
    """A parametrization makes a class that holds its module."""

    def __init__(self):
        super().__init__()
        torch.nn.utils.parametrizations.weight_norm(self.first)


def test_a_finished_fit_keeps_no_layer_alive(tmp_path):
    run = train(tmp_path, Recipe(Normalized), max_epochs=1)
    layer = weakref.ref(run.model.first)
    gc.collect()
    assert layer() is not None
    del run
    gc.collect()
    assert layer() is None
