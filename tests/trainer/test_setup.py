"""The flags and variables, the arguments, and what the callback leaves behind."""

import copy
import os
import pickle
from dataclasses import replace

import pytest
import torch

from lightning_det import Deterministic, DeterministicMixin
from lightning_det.trainer.internals import versions
from lightning_det.trainer.internals.patches import Mixin
from tests.support.data import shuffled, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, assert_same_ending, prepare, train

APPLIED = (True, True, False, "0")


def set_up():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        os.environ.get("HOROVOD_FUSION_THRESHOLD"),
    )


class Watches(Model):
    def loss(self, batch):
        self.set_up = set_up()
        return super().loss(batch)

    def test_step(self, batch):
        return self.loss(batch)

    def predict_step(self, batch):
        return self.loss(batch) + torch.rand(())


def test_construction_applies_the_set_up():
    assert set_up() != APPLIED
    Deterministic()
    assert set_up() == APPLIED
    assert not torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize("given", [None, ":16:8"])
def test_the_workspace_of_cublas_is_left_to_the_user(tmp_path, given):
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    if given:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = given
    train(tmp_path, Recipe())
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == given


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("argument", [{"deterministic": False}, {"benchmark": True}, {"deterministic": "warn"}])
def test_overrides_a_contradicting_trainer_and_says_so(tmp_path, stage, argument):
    run = prepare(tmp_path, Recipe(Watches), "run", **argument)
    with pytest.warns(UserWarning, match=rf"switches .* or Trainer\({next(iter(argument))}="):
        getattr(run.trainer, stage)(run.model, shuffled())
    assert run.model.set_up == APPLIED


def test_a_plain_run_gets_no_warning(tmp_path, recwarn):
    whole = train(tmp_path, Recipe(val=validation), deterministic=True)
    train(tmp_path, Recipe(val=validation), "resumed", whole.checkpoints[5])
    assert not [warning for warning in recwarn if "lightning_det:" in str(warning.message)]


def test_repeated_prediction_still_varies(tmp_path):
    run = train(tmp_path, Recipe(Watches))
    batches = list(validation())
    loader = torch.utils.data.DataLoader(batches, None)
    assert run.trainer.predict(run.model, loader) != run.trainer.predict(run.model, loader)


def test_import_changes_nothing_and_registers_the_strategies(program):
    code = f"""
import os, torch, {pl.__name__} as pl
def state():
    flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic
    return flags, torch.get_rng_state().tolist()
before = state()
import lightning_det
assert state() == before and not torch.cuda.is_initialized() and "HOROVOD_FUSION_THRESHOLD" not in os.environ
print(type(pl.Trainer(strategy="det_ddp", accelerator="cpu", logger=False).strategy).__name__, state() != before)
"""
    assert "DeterministicDDPStrategy True" in program(code, whole=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on_divergence": "stop"}, "'auto', 'raise' or 'warn'"),
        ({"every_n_steps": 0}, "integer of 1 or more"),
        ({"every_n_steps": True}, "integer of 1 or more"),
        ({"ledger_dir": 3}, "a path, an fsspec URL or None"),
        ({"ledger_dir": "nowhere://bucket"}, "nowhere"),
        ({"kernels": "no"}, "True or False"),
        ({"seed": 1}, "seed_everything"),
        ({"ledger": "x"}, "on_divergence, ledger_dir, every_n_steps"),
    ],
)
def test_bad_arguments_fail_at_construction(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Deterministic(**arguments)
    assert set_up() != APPLIED


def test_two_callbacks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="more than one Deterministic"):
        train(tmp_path, Recipe(callbacks=lambda: [Deterministic()]))


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="mixin first"):
        type("Late", (pl.strategies.DDPStrategy, DeterministicMixin), {})


def test_an_unseeded_run_warns_and_still_resumes(tmp_path):
    torch.seed()
    recipe = Recipe(seed=None)
    with pytest.warns(UserWarning, match="seems to be no seed"):
        whole = train(tmp_path, recipe)
    torch.seed()
    assert_same_ending(whole, train(tmp_path, recipe, "resumed", whole.checkpoints[5]))


def test_the_checkpoints_seed_wins(tmp_path):
    whole = train(tmp_path, Recipe(val=validation))
    assert_same_ending(whole, train(tmp_path, Recipe(val=validation, seed=99), "resumed", whole.checkpoints[5]))


def test_one_seed_repeats_and_another_does_not(tmp_path):
    first, second, other = (train(tmp_path, Recipe(save=None, seed=seed)).weights for seed in (1, 1, 2))
    assert first == second != other


def test_an_untested_lightning_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "TESTED", ("1.0",))
    with pytest.warns(UserWarning, match=f"Lightning {pl.__version__} is untested"):
        train(tmp_path, Recipe(save=None))


class Fails(Model):
    def on_train_epoch_end(self):
        raise KeyError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [Model, Fails])
def test_nothing_stays_wrapped(tmp_path, model):
    run = prepare(tmp_path, Recipe(model, val=validation), "run")
    try:
        run.fit()
    except KeyError:
        assert model is Fails
    trainer, epoch = run.trainer, run.trainer.fit_loop.epoch_loop
    holders = (trainer, trainer.fit_loop, epoch, epoch.val_loop)
    parts = [trainer, trainer.precision_plugin, *(value for holder in holders for value in vars(holder).values())]
    assert not [part for part in parts if isinstance(part, Mixin)]


def test_the_callback_can_be_copied_after_a_run(tmp_path):
    whole = train(tmp_path, Recipe())
    resumed = train(tmp_path, Recipe(), "resumed", whole.checkpoints[5])
    callback = next(item for item in resumed.trainer.callbacks if isinstance(item, Deterministic))
    assert copy.deepcopy(callback).report == pickle.loads(pickle.dumps(callback)).report == resumed.report


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_verifies_under_a_new_logger_version(tmp_path, logger):
    pytest.importorskip("tensorboard")
    make = getattr(pl.loggers, logger)
    whole = train(tmp_path, Recipe(), logger=make(tmp_path))
    resumed = train(tmp_path, Recipe(), "resumed", whole.checkpoints[5], logger=make(tmp_path))
    assert (resumed.trainer.logger.version, resumed.report.status) == (1, "verified")


def test_the_mixin_works_on_a_users_strategy(tmp_path):
    class Mine(DeterministicMixin, pl.strategies.SingleDeviceStrategy):
        pass

    recipe = Recipe(options=None, trainer={"strategy": Mine})
    whole = train(tmp_path, recipe)
    resumed = train(tmp_path, replace(recipe, options={"every_n_steps": 2}), "resumed", whole.checkpoints[5])
    assert_same_ending(whole, resumed)
    assert resumed.trainer.strategy.report is resumed.report
    assert resumed.report.status == "verified"
