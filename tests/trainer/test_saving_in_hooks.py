"""A save changes neither the order of the hooks nor what they see."""

import pytest
import torch

from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, SaveIn, Saver, train


class Shrinks(Model):
    def on_train_batch_end(self, *arguments):
        self.last.weight.data *= 0.9


def with_other_weights(module, save):
    live, module.last.weight.data = module.last.weight.data, torch.ones_like(module.last.weight)
    save()
    module.last.weight.data = live


class Exports(pl.Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        with_other_weights(module, lambda: trainer.save_checkpoint(trainer.output_folder / "average.ckpt"))


class SavesAverages(Saver):
    def _save_checkpoint(self, trainer, filepath):
        with_other_weights(trainer.lightning_module, lambda: Saver._save_checkpoint(self, trainer, filepath))


@pytest.mark.parametrize("saver", ["callback", "checkpointer"])
def test_later_hooks_do_not_act_on_weights_that_were_swapped_for_a_save(tmp_path, saver):
    swapping = Exports() if saver == "callback" else SavesAverages(tmp_path, every_n_train_steps=1)
    saved = train(tmp_path, Recipe(Shrinks, save=None, callbacks=lambda: [swapping]), enable_checkpointing=True)
    unsaved, unshrunk = (train(tmp_path, Recipe(model, save=None)) for model in (Shrinks, Model))
    assert saved.weights == unsaved.weights != unshrunk.weights


class ReturnsAnObject(Shrinks):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "extra": object()}


def test_arguments_that_cannot_be_stored_make_the_resume_say_so(tmp_path):
    recipe = Recipe(ReturnsAnObject, save=None, callbacks=lambda: [SaveIn("on_train_batch_end")])
    with pytest.warns(UserWarning, match="whose arguments cannot be stored.*Save with ModelCheckpoint"):
        resumed = train(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[5])
    assert resumed.report.status == "unverifiable"
