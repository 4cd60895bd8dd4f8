"""State that users keep outside any `state_dict`, and that a resume must bring back all the same."""

import io
import pickle
import queue
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from torchmetrics import wrappers

from tests.support.data import validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, assert_resumes, train


class Anneals(Model):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"scale": 1.0})
        self.weights, self.settings = {}, SimpleNamespace(shift=0)

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.hparams.scale = self.weights["total"] = self.settings.shift = 1 + self.current_epoch / 4

    def loss(self, batch):
        return super().loss(batch * self.hparams.scale + self.settings.shift) * self.weights["total"]


class Decays(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        self.factor = 1 - trainer.current_epoch / 100

    def on_train_batch_end(self, trainer, module, *arguments):
        module.last.weight.data *= self.factor


class Collects(Model):
    def __init__(self):
        super().__init__()
        self.outputs, self.by_stage, self.replaced = [], {"train": []}, {"train": []}

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        for outputs in (self.outputs, self.by_stage["train"], self.replaced["train"]):
            outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.note("collected", self.outputs, self.by_stage, self.replaced)
        self.outputs.clear()
        self.start_over("train")

    def start_over(self, stage):
        self.by_stage[stage].clear()
        self.replaced[stage] = []


class InheritsCollecting(Collects):
    def on_train_epoch_end(self):
        super().on_train_epoch_end()


class Wrapped(Model):
    def __init__(self):
        super().__init__()
        self.running = wrappers.Running(torchmetrics.MeanMetric(), 3)
        self.extremes = wrappers.MinMaxMetric(torchmetrics.MeanMetric())

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.running(loss.detach())
        self.extremes.update(loss.detach())
        self.note("wrapped", self.running.compute(), self.extremes.compute())
        self.extremes.reset()
        return loss


class Scripted(Model):
    def __init__(self, convert):
        super().__init__()
        self.first = convert(self.first)
        self.norm = torch.jit.script(torch.nn.Sequential(self.norm, torch.nn.Dropout()))


class Logs(Model):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("extra", loss, **self.options)
        return loss

    def on_train_epoch_end(self):
        self.note("extra", self.trainer.callback_metrics["extra"])


class SwapsALayer(Model):
    def on_train_epoch_start(self):
        self.drop = torch.nn.Dropout(self.current_epoch / 4)


RECIPES = {
    "a new layer": Recipe(SwapsALayer),
    "items of dicts": Recipe(Anneals),
    "a callback's attribute": Recipe(callbacks=lambda: [Decays()]),
    "step outputs": Recipe(InheritsCollecting),
    "metric wrappers": Recipe(Wrapped),
    "logged with its graph": Recipe(partial(Logs, enable_graph=True, on_step=False, on_epoch=True)),
}
if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
    RECIPES |= {
        "scripted": Recipe(partial(Scripted, torch.jit.script), val=validation),
        "traced": Recipe(partial(Scripted, lambda layer: torch.jit.trace(layer, torch.ones(2, layer.in_features)))),
    }


@pytest.mark.parametrize("name", RECIPES)
def test_resumes(tmp_path, name):
    assert_resumes(tmp_path, RECIPES[name], every=3)


@pytest.mark.parametrize("options", [{"prog_bar": True}, {"on_epoch": True}, {"reduce_fx": "max"}], ids=str)
def test_log_options_may_change_between_the_runs(tmp_path, options):
    whole = train(tmp_path, Recipe(Logs))
    resumed = train(tmp_path, Recipe(partial(Logs, **options)), "resumed", whole.checkpoints[1])
    assert (resumed.report.status, resumed.state) == ("verified", whole.state)


def test_restored_results_are_copied_as_lightnings_own(tmp_path):
    whole = train(tmp_path, Recipe(Logs))
    resumed = train(tmp_path, Recipe(Logs), "resumed", whole.checkpoints[1])
    results = whole.trainer.fit_loop.epoch_loop._results
    copied = pickle.loads(pickle.dumps(resumed.trainer.fit_loop.epoch_loop._results))
    assert (type(copied), list(copied)) == (type(results), list(results))


class HandsOver(pl.Callback):
    def __init__(self):
        self.jobs = queue.Queue()

    def on_train_epoch_end(self, trainer, module):
        self.jobs.put(trainer.current_epoch)


def test_a_queues_counter_stays_with_its_process(tmp_path):
    recipe = Recipe(callbacks=lambda: [HandsOver()])
    source, callback = train(tmp_path, recipe).checkpoints[9], HandsOver()
    train(tmp_path, replace(recipe, callbacks=lambda: [callback]), "resumed", source)
    assert callback.jobs.unfinished_tasks == callback.jobs.qsize() == 1


class OpensOnce(pl.Callback):
    is_open = False

    def on_train_epoch_end(self, trainer, module):
        if not self.is_open:
            self.log_file, self.is_open = io.StringIO(), True
        self.log_file.write(str(trainer.current_epoch))


def test_a_flag_does_not_come_back_without_its_object(tmp_path):
    recipe = Recipe(callbacks=lambda: [OpensOnce()])
    resumed = train(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[5])
    assert resumed.trainer.callbacks[0].log_file.getvalue() == "12"
