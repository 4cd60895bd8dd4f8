"""What a script sees after a new start: in the middle of a fit, after its end, and with several fits."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_det import Deterministic
from lightning_det.autoresume.errors import FolderError
from tests.autoresume.program import (
    QUIET,
    AtStep,
    Killed,
    Net,
    checkpoints,
    digest,
    fit,
    kill,
    loader,
    start_again,
    started,
)
from tests.support.namespace import pl

ModelCheckpoint = pl.callbacks.ModelCheckpoint


def killed(root, *callbacks, step=8, **arguments):
    with pytest.raises(Killed):
        started(root, *callbacks, at=(step, kill), **arguments)


def stop(trainer):
    trainer.should_stop = True


@pytest.fixture
def whole(tmp_path):
    """Without autoresume, so that each comparison also shows that the saves change nothing."""
    return started(tmp_path / "whole", options={"autoresume": None})


@pytest.mark.parametrize("every, first", [(3, 6), (5, 5), ("0.000001s", 8), ("1h", 0)])
def test_a_new_start_goes_on_from_the_latest_save(tmp_path, whole, every, first):
    killed(tmp_path, every=every)
    again = started(tmp_path, every=every)
    assert (again.weights, again.steps) == (whole.weights, list(range(first, 20)))
    assert again.report.verified_steps == (8 - first if first else 0)
    assert (tmp_path / "job" / "lightning_det").is_dir() and not (tmp_path / "lightning_det").exists()


def test_an_interrupted_fit_goes_on_in_the_same_process(tmp_path, whole):
    killed(tmp_path)
    pl.seed_everything(1)
    again = fit(tmp_path)
    assert (again.weights, again.steps[0]) == (whole.weights, 6)


@pytest.mark.parametrize("number, status", [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
@pytest.mark.parametrize("step", [7, 9, 19], ids=["inside an epoch", "before a validation", "in the last step"])
def test_a_stop_saves_and_does_not_look_finished(tmp_path, whole, number, status, step):
    with pytest.raises(SystemExit) as ended:
        started(tmp_path, at=(step, lambda _: os.kill(os.getpid(), number)), every="1h")
    again = started(tmp_path)
    assert ended.value.code == status
    assert (again.weights, again.steps) == (whole.weights, list(range(step + 1, 20)))
    assert again.trainer.callback_metrics == whole.trainer.callback_metrics


def test_a_fit_that_the_script_stops_at_a_signal_is_only_paused(tmp_path, whole):
    trainers = []
    earlier = signal.signal(signal.SIGUSR2, handler := lambda *_: stop(trainers[0]))
    try:
        paused = started(
            tmp_path, at=(7, lambda trainer: (trainers.append(trainer), os.kill(os.getpid(), signal.SIGUSR2)))
        )
        assert signal.getsignal(signal.SIGUSR2) is handler
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    again = started(tmp_path)
    assert (paused.steps + again.steps, again.weights) == (whole.steps, whole.weights)


ENDINGS = {
    "max_epochs": lambda: ([], {}),
    "max_steps": lambda: ([], {"max_steps": 13}),
    "early stopping": lambda: ([pl.callbacks.EarlyStopping("loss", patience=1)], {}),
    "should_stop": lambda: ([], {"at": (11, stop)}),
    "weight averaging": lambda: ([pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)], {}),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_finished_fit_is_not_trained_again_and_the_script_sees_the_same(tmp_path, ending):
    def script():
        callbacks, arguments = ENDINGS[ending]()
        best = ModelCheckpoint(monitor="loss")
        fitted = started(tmp_path, best, *callbacks, logger=pl.loggers.CSVLogger(tmp_path), **arguments)
        trainer = fitted.trainer
        seen = [fitted.weights, trainer.global_step, trainer.current_epoch, trainer.should_stop, torch.rand(1)]
        seen += [dict(trainer.callback_metrics), best.best_model_path, best.best_model_score]
        return fitted.steps, [*seen, trainer.test(ckpt_path="best", dataloaders=loader(), verbose=False)]

    steps, seen = script()
    saves = checkpoints(tmp_path)
    assert steps and script() == ([], seen)
    assert checkpoints(tmp_path) == saves


@pytest.mark.parametrize("same_trainer", [False, True])
def test_several_fits_go_on_in_the_right_one(tmp_path, same_trainer):
    def script(root, kill_in=None):
        start_again()
        net = Net()
        steps = []
        for number in range(3):
            if number == 0 or not same_trainer:
                hook = AtStep()
                det = Deterministic(autoresume=root, autoresume_every=3)
                trainer = pl.Trainer(callbacks=[hook, det], logger=False, enable_checkpointing=False, **QUIET)
            trainer.fit_loop.max_epochs = trainer.current_epoch + 2
            hook.steps().clear()
            hook.act = lambda _, hook=hook, dies=number == kill_in: dies and len(hook.steps()) == 7 and kill(_)
            trainer.fit(net, loader(number))
            steps.append(len(hook.steps()))
        return digest(net), steps

    weights, steps = script(tmp_path / "whole")
    assert steps == [10, 10, 10]
    with pytest.raises(Killed):
        script(tmp_path / "job", kill_in=1)
    assert script(tmp_path / "job") == (weights, [0, 5 if same_trainer else 4, 10])
    assert script(tmp_path / "job") == (weights, [0, 0, 0])


def test_a_finished_fit_is_not_taken_for_another_fold(tmp_path):
    """As when a script passes over the folds whose results it has."""

    def fold(rows):
        start_again()
        trainer = pl.Trainer(callbacks=Deterministic(autoresume=tmp_path), max_epochs=1, default_root_dir=tmp_path)
        trainer.fit(Net(), DataLoader(Subset(loader().dataset, rows), 4))

    fold(range(8))
    fold(range(8))
    with pytest.raises(FolderError, match="it differs in the data"):
        fold(range(8, 16))


def test_the_scripts_checkpoint_counts_until_the_job_has_a_save(tmp_path):
    started(tmp_path / "base", ModelCheckpoint(tmp_path, "base"), max_epochs=1)
    whole = started(tmp_path / "whole", ckpt_path=tmp_path / "base.ckpt")
    killed(tmp_path, ckpt_path=tmp_path / "base.ckpt", step=13)
    again = started(tmp_path, ckpt_path=tmp_path / "base.ckpt")
    assert (whole.steps[0], again.steps[0], again.weights) == (5, 12, whole.weights)


def test_the_best_checkpoint_outlasts_a_new_version_of_the_logger(tmp_path):
    killed(tmp_path, ModelCheckpoint(monitor="loss"), logger=pl.loggers.CSVLogger(tmp_path), step=13)
    again = started(tmp_path, best := ModelCheckpoint(monitor="loss"), logger=pl.loggers.CSVLogger(tmp_path))
    assert again.trainer.logger.version == 1
    assert Path(best.best_model_path) == tmp_path / "lightning_logs/version_0/checkpoints/epoch=1-step=10.ckpt"


@pytest.mark.parametrize("every", [4, 100])
def test_repeated_steps_give_their_checkpoints_the_same_names(tmp_path, every):
    def saver(root):
        return ModelCheckpoint(root / "own", "best", monitor="loss", save_last=True)

    for root in (tmp_path / "whole", tmp_path):
        (root / "own").mkdir(parents=True)
        (root / "own" / "last.ckpt").write_text("of another run")
    started(tmp_path / "whole", saver(tmp_path / "whole"))
    killed(tmp_path, saver(tmp_path), every=every, step=7)
    started(tmp_path, saver(tmp_path), every=every)
    assert sorted(os.listdir(tmp_path / "own")) == sorted(os.listdir(tmp_path / "whole" / "own"))
    assert (tmp_path / "own" / "last.ckpt").read_text() == "of another run"
    assert torch.load(tmp_path / "own" / "best.ckpt")["global_step"] == 10


def test_a_fit_with_another_configuration_overwrites_no_checkpoint(tmp_path):
    killed(tmp_path, ModelCheckpoint(tmp_path / "own", "best"), every=100)
    first = (tmp_path / "own" / "best.ckpt").read_bytes()
    started(tmp_path, ModelCheckpoint(tmp_path / "own", "best"), max_epochs=2)
    assert (tmp_path / "own" / "best.ckpt").read_bytes() == first


def test_objects_among_the_hyperparameters_do_not_bar_the_resume(tmp_path, whole):
    start_again()
    with pytest.raises(Killed):
        fit(tmp_path, net=Net(note=torch.nn.MSELoss()), at=(8, kill))
    start_again()
    assert fit(tmp_path, net=Net(note=torch.nn.MSELoss())).weights == whole.weights


def test_a_save_in_the_background_is_waited_for(tmp_path, whole):
    killed(tmp_path, plugins=[pl.plugins.io.AsyncCheckpointIO()])
    again = started(tmp_path, plugins=[pl.plugins.io.AsyncCheckpointIO()])
    assert (again.weights, again.steps[0]) == (whole.weights, 6)


def test_a_fit_inside_another_is_no_fit_of_the_job(tmp_path):
    outer = started(tmp_path, at=(4, lambda _: fit(tmp_path, max_epochs=1)))
    assert len(outer.steps) == 20 and not (tmp_path / "job" / "fit-1").exists()


@pytest.mark.parametrize("as_callback", [False, True])
def test_the_trials_of_a_finder_are_no_fits_of_the_job(tmp_path, as_callback):
    def script(root, *at):
        start_again()
        net = Net()
        finding = {"attr_name": "rate", "max_lr": 0.1}
        finders = [pl.callbacks.LearningRateFinder(num_training_steps=15, **finding)] * as_callback
        callbacks = [hook := AtStep(*at), Deterministic(autoresume=root, autoresume_every=3), *finders]
        trainer = pl.Trainer(callbacks=callbacks, max_epochs=4, logger=False, default_root_dir=root, **QUIET)
        if not as_callback:
            pl.tuner.Tuner(trainer).lr_find(net, loader(), num_training=15, **finding)
        trainer.fit(net, loader())
        return digest(net), hook.steps()[0]

    weights, _ = script(tmp_path / "whole")
    with pytest.raises(Killed):
        script(tmp_path / "job", 17, kill)
    assert script(tmp_path / "job") == (weights, 15)
    assert not (tmp_path / "job" / "fit-1").exists()
