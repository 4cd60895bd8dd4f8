"""Where stock Lightning keeps what it has logged, and what its callbacks leave out of their `state_dict`."""

from contextlib import nullcontext

import pytest
import torch

from tests.support.namespace import pl
from tests.trainer.internals.assumptions import BATCHES, Journal, assumes, fit


@assumes("logged.py", "an epoch's mean is summed up in a result's `value` and `cumulated_batch_size`, until a reset")
def test_the_sums_of_logged_values(tmp_path):
    seen = []

    def look(module):
        result = module.trainer.fit_loop.epoch_loop._results["training_step.loss"]
        seen.append((int(result.cumulated_batch_size), result.has_reset))
        result.value = torch.tensor(30.0)

    trainer = fit(tmp_path, Journal(on_train_batch_end=look, on_train_end=look))
    assert seen == [(1, False), (2, False), (3, False), (0, True)]
    assert trainer._logger_connector._callback_metrics["loss_epoch"] == 30 / BATCHES


@assumes("logged.py", "a name that is logged again is refused unless its result's `meta` is that of a first call")
@pytest.mark.parametrize("prog_bar", [False, True])
def test_how_logged_options_are_compared(prog_bar):
    results = pl.Trainer(logger=False).fit_loop.epoch_loop._results
    empty = type(results)(results.training)
    results.log("training_step", "loss", torch.ones(()), prog_bar=True)
    empty.log("training_step", "loss", torch.ones(()), prog_bar=prog_bar)
    results["training_step.loss"].meta = empty["training_step.loss"].meta
    refusal = pytest.raises(pl.utilities.exceptions.MisconfigurationException, match="twice")
    with refusal if prog_bar else nullcontext():
        results.log("training_step", "loss", torch.ones(()))


@assumes("logged.py", "a validation's results hold their means in `_computed` when `on_validation_end` is called")
def test_a_validations_results_are_computed_before_its_end(tmp_path):
    seen = []

    def look(module):
        results = module.trainer.fit_loop.epoch_loop.val_loop._results
        seen.extend((results._forked_name(item, False)[1], item._computed) for item in results.values())

    fit(tmp_path, Journal(on_validation_batch_end=look, on_validation_end=look))
    assert seen == [("val", None), ("val", None), ("val", 0.5)]


@assumes("callbacks.py", "ModelCheckpoint skips the step in `_last_global_step_saved`, which its state leaves out")
@pytest.mark.parametrize(("saved_at", "files"), [(0, 1), (BATCHES, 0)])
def test_a_checkpointer_saves_each_step_once(tmp_path, saved_at, files):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=BATCHES)
    saver._last_global_step_saved = saved_at
    fit(tmp_path, Journal(), callbacks=[saver])
    assert len(list(tmp_path.glob("*.ckpt"))) == files
    assert not any("step_saved" in key for key in saver.state_dict())


@assumes("callbacks.py", "a requested stop takes effect only once `_can_stop_early` is true")
@pytest.mark.parametrize(("min_epochs", "answers"), [(None, [True]), (1, [False] * BATCHES)])
def test_a_stop_can_be_held_back(tmp_path, min_epochs, answers):
    seen = []

    def stop(module):
        module.trainer.should_stop = True
        seen.append(module.trainer.fit_loop._can_stop_early)

    fit(tmp_path, Journal(on_train_batch_end=stop), min_epochs=min_epochs)
    assert seen == answers


@assumes("callbacks.py", "StochasticWeightAveraging keeps a loaded scheduler state until `on_train_epoch_start`")
def test_weight_averaging_builds_its_scheduler_late(tmp_path):
    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)

    def look(module):
        seen.append((resumed._scheduler_state is not None, len(module.trainer.lr_scheduler_configs)))

    fit(tmp_path, Journal(), callbacks=[averaging()], max_epochs=2).save_checkpoint(path := tmp_path / "run.ckpt")
    seen, resumed = [], averaging()
    fit(tmp_path, Journal(on_train_start=look, on_train_epoch_start=look), path, callbacks=[resumed], max_epochs=3)
    assert seen == [(True, 0), (True, 1)]


@assumes("callbacks.py", "the finders search in `on_fit_start`, and in no later hook of a fit")
@pytest.mark.parametrize("finder", [pl.callbacks.BatchSizeFinder, pl.callbacks.LearningRateFinder])
def test_when_the_finders_search(finder):
    hooks = {name for name in vars(finder) if name.startswith("on_")}
    assert hooks - {"on_validation_start", "on_test_start", "on_predict_start"} == {"on_fit_start"}
