"""Every loop configuration resumes exactly, from wherever the checkpoint was saved."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.cases import first_and_slow
from tests.support.data import BATCH, Stream, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import AT_EPOCH_END, AT_VALIDATION_END, Recipe, SaveIn, assert_resumes


class Scheduled(Model):
    def __init__(self, make, **config):
        super().__init__()
        self.make, self.config = make, config

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.make(optimizer, self.trainer), **self.config}]


def plateau(optimizer, trainer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.7, threshold=0.8)


def one_cycle(optimizer, trainer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, trainer.estimated_stepping_batches)


def warm_then_cosine(optimizer, trainer):
    stages = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, stages, [3])


def halving(optimizer, trainer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


class Measured(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.median = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.val_mean, self.outputs = torchmetrics.MeanMetric(), []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean(loss.detach())
        self.median.update(loss.detach())
        self.outputs.append(loss.detach())
        self.log("mean", self.mean, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.val_mean.update(batch.mean())
        self.log("val_mean", self.val_mean)

    def on_train_epoch_end(self):
        self.note("measured", self.median.compute(), self.outputs, dict(self.trainer.callback_metrics))
        self.median.reset()
        self.outputs.clear()


class Queue(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("recent", torch.zeros(()), persistent=False)

    def loss(self, batch):
        if self.training:
            self.recent = self.recent / 2 + batch.mean()
        return super().loss(batch + self.recent)


class Thaws(Model):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.first.requires_grad_(self.current_epoch > 0)
        self.norm.train(self.current_epoch != 1)
        self.drop.p = 0.1 * (self.current_epoch + 1)


class HoldsGenerators(Model):
    def __init__(self):
        super().__init__()
        self.sources = {"torch": torch.Generator(), "numpy": [np.random.RandomState(), np.random.default_rng()]}
        self.python = random.Random()
        self.philox = np.random.Generator(np.random.Philox(4))

    def loss(self, batch):
        drawn = [source.normal() for source in (*self.sources["numpy"], self.philox, np.random)]
        drawn += [self.python.gauss(0, 1), random.random(), torch.rand((), generator=self.sources["torch"]).item()]
        return super().loss(batch + sum(drawn) / 10)


class Perturbs(pl.Callback):
    def __init__(self):
        self.generator = np.random.default_rng(8)

    def perturb(self, trainer, module, *arguments):
        module.last.bias.data += self.generator.normal() / 100 + torch.rand(1) / 100

    on_train_epoch_start = on_train_batch_start = on_train_batch_end = on_train_epoch_end = perturb


class Manual(Model):
    """Two optimizers, one of which accumulates over three batches, and a scheduler stepped by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        often, seldom = self.optimizers()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in (often, seldom)[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        often = torch.optim.RMSprop([*self.first.parameters(), *self.norm.parameters()])
        return [often, torch.optim.SGD(self.last.parameters(), 0.01, 0.9)], [lr_scheduler.ExponentialLR(often, 0.9)]


class SchedulesAtEpochEnd(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(Model.training_step(self, batch, batch_idx))
        self.optimizers()[0].step()
        self.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


def test_a_scheduler_whose_turn_comes_first_in_a_resume_gets_no_warning_of_the_order(tmp_path, recwarn):
    assert_resumes(tmp_path, Recipe(SchedulesAtEpochEnd, trainer={"max_epochs": 2}))
    assert not [each for each in recwarn if "lr_scheduler.step()" in str(each.message)]


class Lbfgs(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.05, max_iter=2)

    def note(self, event, *values):
        super().note(event.replace("training_step", "closure"), *values)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().note("training_step", outputs)


class Recomputes(Model):
    def forward(self, rows):
        return self.last(checkpoint(lambda hidden: self.drop(hidden).tanh(), self.first(rows), use_reentrant=False))


class Compiled(Model):
    def __init__(self):
        super().__init__()
        self.first = torch.compile(self.first, backend="aot_eager")
        self.drop = torch.compile(self.drop, backend="aot_eager")


class Skips(Model):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 1 else loss


class EndsEpochEarly(Model):
    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        return -1 if batch_idx == 3 else None


class Sparse(Model):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 5, sparse=True)

    def loss(self, batch):
        return super().loss(batch + self.table(batch[:, 0].long()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Lazy(Model):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.LazyLinear(1)


class Finetuning(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.first, optimizer)


class OnlyUnfrozen(Model):
    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], 0.01)


def with_callback(name, *arguments, **options):
    return lambda: [getattr(pl.callbacks, name)(*arguments, **options)]


def validated(model=Model, **trainer):
    return Recipe(model, val=validation, trainer=trainer)


RECIPES = {
    "validation each epoch": validated(),
    "validation by batches": validated(val_check_interval=3),
    "validation by fraction": validated(val_check_interval=0.5),
    "validation every other epoch": validated(check_val_every_n_epoch=2, max_epochs=4),
    "validation across epochs": validated(val_check_interval=5, check_val_every_n_epoch=None, max_epochs=4),
    "validation of a stream": replace(validated(val_check_interval=3), train=lambda: DataLoader(Stream(), BATCH)),
    "accumulation": validated(accumulate_grad_batches=3, val_check_interval=2, gradient_clip_val=0.1),
    "max_steps": validated(max_steps=10, max_epochs=-1),
    "plateau": validated(partial(Scheduled, plateau, monitor="val"), max_epochs=4),
    "plateau by step": validated(partial(Scheduled, plateau, monitor="loss_step", interval="step")),
    "plateau on an epoch's mean": validated(partial(Scheduled, plateau, monitor="loss_epoch")),
    "one cycle": validated(partial(Scheduled, one_cycle, interval="step")),
    "sequential": validated(partial(Scheduled, warm_then_cosine, interval="step")),
    "by epoch": validated(partial(Scheduled, halving)),
    "every third step": validated(partial(Scheduled, halving, interval="step", frequency=3)),
    "metrics": validated(Measured, val_check_interval=2),
    "non-persistent buffer": validated(Queue),
    "modes and attributes": validated(Thaws),
    "held generators": validated(HoldsGenerators),
    "random hooks": replace(validated(), callbacks=lambda: [Perturbs()]),
    "manual": validated(Manual, val_check_interval=2),
    "closures": validated(Lbfgs),
    "bf16-mixed": validated(precision="bf16-mixed"),
    "bf16-true": validated(precision="bf16-true"),
    "64-true": validated(precision="64-true"),
    "activation checkpointing": validated(Recomputes),
    "compiled": validated(Compiled),
    "skipped steps": validated(Skips),
    "epochs ended early": validated(EndsEpochEarly, val_check_interval=2),
    "sparse gradients": validated(Sparse, accumulate_grad_batches=3, val_check_interval=2),
    "lazy module": Recipe(Lazy, val=validation, trainer={"num_sanity_val_steps": 0}),
    "early stopping": replace(
        validated(max_epochs=9, val_check_interval=2), callbacks=with_callback("EarlyStopping", "val", 9, 3)
    ),
    "early stopping, min_epochs": replace(
        validated(max_epochs=9, min_epochs=3), callbacks=with_callback("EarlyStopping", "val", 9, 1)
    ),
    "accumulation schedule": replace(
        validated(val_check_interval=2), callbacks=with_callback("GradientAccumulationScheduler", {1: 3, 2: 2})
    ),
    "learning rate monitor": replace(
        validated(partial(Scheduled, halving)), callbacks=with_callback("LearningRateMonitor")
    ),
    "weight averaging": replace(
        validated(max_epochs=4), callbacks=with_callback("StochasticWeightAveraging", 0.01, 2, 1, device=None)
    ),
    "finetuning": replace(validated(OnlyUnfrozen), callbacks=lambda: [Finetuning()]),
    "pruning": replace(validated(), callbacks=with_callback("ModelPruning", "random_unstructured", amount=0.1)),
    "pruning by size": replace(
        validated(check_val_every_n_epoch=2, max_epochs=4),
        callbacks=with_callback("ModelPruning", "l1_unstructured", parameter_names=["weight"], amount=0.2),
    ),
    "tqdm bar": replace(validated(enable_progress_bar=True), callbacks=with_callback("TQDMProgressBar")),
    "rich bar": replace(validated(enable_progress_bar=True), callbacks=with_callback("RichProgressBar")),
}
if hasattr(pl.callbacks, "EMAWeightAveraging"):
    RECIPES["moving average"] = replace(validated(), callbacks=with_callback("EMAWeightAveraging", decay=0.5))

SAVES = {"step": ({"every_n_train_steps": 1}, 4), "validation": (AT_VALIDATION_END, 2), "epoch": (AT_EPOCH_END, 1)}


def resume_cases():
    """The main suite saves every recipe at each step, and every second recipe at each epoch's end too."""
    for number, name in enumerate(RECIPES):
        yield pytest.param(name, "step")
        yield pytest.param(name, "validation", marks=pytest.mark.slow)
        yield pytest.param(name, "epoch", marks=pytest.mark.slow if number % 2 else ())


@pytest.mark.parametrize(("name", "save"), list(resume_cases()))
def test_resumes(tmp_path, name, save):
    options, every = SAVES[save]
    assert_resumes(tmp_path, replace(RECIPES[name], save=options), every=every)


def test_resumes_from_a_save_by_time(tmp_path):
    recipe = replace(validated(val_check_interval=2), save={"train_time_interval": timedelta(microseconds=1)})
    assert_resumes(tmp_path, recipe, every=3)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_train_batch_end",
        "on_validation_start",
        "on_validation_batch_end",
        "on_validation_epoch_end",
        "on_validation_end",
        "on_train_epoch_end",
    ],
)
@pytest.mark.parametrize(
    "model", first_and_slow([Measured, partial(Scheduled, plateau, monitor="val")]), ids=["metrics", "plateau"]
)
def test_resumes_from_a_save_in_a_hook(tmp_path, hook, model):
    trainer = {"val_check_interval": 2, "accumulate_grad_batches": 3}
    recipe = Recipe(model, val=validation, save=None, trainer=trainer)
    recipe.callbacks = lambda: [Perturbs(), SaveIn(hook), Perturbs()]
    goes_back = hook.startswith("on_validation") and hook != "on_validation_end"
    assert_resumes(tmp_path, recipe, every=3 if "batch" in hook else 1, goes_back=goes_back)


class SavesInThread(SaveIn):
    def save(self, trainer, *arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().save, trainer).result()


def test_a_hook_may_wait_for_a_thread_that_saves(tmp_path):
    assert_resumes(tmp_path, Recipe(callbacks=lambda: [SavesInThread("on_train_epoch_end")], save=None))
