"""The steps of a Trainer that `lightning-det check` stands in front of."""

from functools import partial

import pytest

from lightning_det import namespaces
from lightning_det.trainer.internals.interception import STEPS, intercept, is_tuning, move_root
from lightning_det.trainer.namespaces import in_namespace
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import BATCHES, Journal, assumes, build, fit


@pytest.fixture(autouse=True)
def interceptions_are_undone(monkeypatch):
    monkeypatch.setattr(namespaces, "_actions", list(namespaces._actions))
    for namespace in namespaces.imported_namespaces():
        for path, name in STEPS.values():
            owner = in_namespace(namespace, path)
            monkeypatch.setattr(owner, name, getattr(owner, name))


@assumes("interception.py", "a Trainer takes each intercepted step once, and all but the save before `setup`")
def test_the_steps_are_taken_in_order(tmp_path):
    module = Journal(setup=None)

    def note(step, trainer, original, *arguments, **options):
        assert isinstance(trainer, pl.Trainer)
        module.calls.append(step)
        return original(*arguments, **options)

    for step in STEPS:
        intercept(step, partial(note, step))
    fit(tmp_path, module, callbacks=[pl.callbacks.ModelCheckpoint()])
    order = ["build", "select checkpoint", "attach callbacks", "setup", "save"]
    assert [call for call in module.calls if call in order] == order


@assumes("interception.py", "the default logger is made after the root folder is set, and takes that folder")
def test_the_root_can_be_moved_before_the_logger_exists(tmp_path):
    def move(trainer, original, *arguments):
        move_root(trainer, str(tmp_path / "moved"))
        original(*arguments)

    assert build(tmp_path, logger=True).logger.save_dir == str(tmp_path)
    intercept("build", move)
    assert build(tmp_path, logger=True).logger.save_dir == str(tmp_path / "moved")


@assumes("interception.py", "a fit resumes from whatever `_select_ckpt_path` returns")
def test_the_checkpoint_can_be_chosen(tmp_path):
    fit(tmp_path, Journal()).save_checkpoint(path := tmp_path / "run.ckpt")
    intercept("select checkpoint", lambda trainer, original, stage, given, **options: str(path))
    steps = []
    fit(tmp_path, Journal(on_train_start=lambda module: steps.append(module.global_step)), max_epochs=2)
    assert steps == [BATCHES]


@assumes("interception.py", "the module's own callbacks join the trainer's in `_attach_model_callbacks`")
def test_the_modules_callbacks_are_attached(tmp_path):
    module, own, seen = Journal(), pl.Callback(), []
    module.configure_callbacks = lambda: own

    def look(trainer, original):
        seen.append(own in trainer.callbacks)
        original()
        seen.append(own in trainer.callbacks)

    intercept("attach callbacks", look)
    fit(tmp_path, module)
    assert seen == [False, True]


@assumes("interception.py", "the Tuner's finders have `_early_exit` set, and those of a real fit have not")
def test_the_tuner_is_told_from_a_fit(tmp_path):
    class Seen(Exception):
        pass

    def look(module):
        raise Seen(is_tuning(module.trainer))

    with pytest.raises(Seen, match="True"):
        pl.tuner.Tuner(build(tmp_path)).lr_find(Journal(setup=look))
    with pytest.raises(Seen, match="False"):
        fit(tmp_path, Journal(setup=look), callbacks=[pl.callbacks.LearningRateFinder()])
