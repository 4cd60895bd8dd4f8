"""What a script sees after a new start: in the middle of a fit, after its end, and with several fits."""

import csv
import importlib
import os
import signal
import sys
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
from tests.support.signals import slurm_variables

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


@pytest.mark.parametrize("further_steps", [0, 2])
def test_a_later_fit_does_not_go_on_from_the_requeue_of_an_earlier_one(tmp_path, whole, further_steps):
    os.environ.update(slurm_variables(tmp_path))
    requeue = AtStep(6, lambda _: signal.raise_signal(signal.SIGUSR1))
    arguments = {"every": "1h", "options": {"steps_after_stop": further_steps}}
    killed(tmp_path, requeue, step=12, **arguments)
    assert (tmp_path / "scontrol.called").exists()
    again = started(tmp_path, **arguments)
    assert (again.weights, again.steps[0], again.report.status) == (whole.weights, 7, "verified")
    assert fit(tmp_path).steps[0] == 0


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


class Fold(pl.LightningDataModule):
    def __init__(self, rows, num_workers=0):
        super().__init__()
        self.rows = Subset(loader().dataset, rows)
        self.num_workers = num_workers

    def train_dataloader(self):
        return DataLoader(self.rows, 4)


@pytest.mark.parametrize("in_module", [False, True])
def test_a_script_may_pass_over_the_folds_that_it_has_done(tmp_path, in_module):
    def script(*folds, workers=0):
        start_again()
        steps = []
        for first_row in folds:
            data = Fold(range(first_row, first_row + 8), workers)
            callbacks = [hook := AtStep(), Deterministic(autoresume=tmp_path)]
            trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, logger=False, enable_checkpointing=False, **QUIET)
            trainer.fit(net := Net(), data if in_module else data.train_dataloader())
            steps.append((len(hook.steps()), digest(net)))
        return steps

    _, (_, second) = script(0, 4)
    assert [steps for steps, _ in script(4, 8)] == [0, 2]
    assert script(4, workers=8) == [(0, second)]
    with pytest.raises(FolderError, match=r"it differs in (the data|datamodule\.rows)"):
        script(12)


def test_the_scripts_checkpoint_counts_until_the_job_has_a_save(tmp_path):
    started(tmp_path, ModelCheckpoint(tmp_path, "base"), max_epochs=1, options={"autoresume": None})
    whole = started(tmp_path / "whole", ckpt_path=tmp_path / "base.ckpt", options={"require": "restored"})
    killed(tmp_path, ckpt_path=tmp_path / "base.ckpt", step=13)
    again = started(tmp_path, ckpt_path=tmp_path / "base.ckpt")
    assert (whole.steps[0], again.steps[0], again.weights) == (5, 12, whole.weights)


def logged_rows(logger):
    """Without the verdicts."""
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(row["step"], row["loss"]) for row in csv.DictReader(file) if row["loss"]]


SAVERS = {
    "the best two": lambda: ModelCheckpoint(monitor="loss", save_top_k=2, save_last="link"),
    "the latest": ModelCheckpoint,
    "by steps": lambda: ModelCheckpoint(every_n_train_steps=13, save_last=True),
    "all": lambda: ModelCheckpoint(save_top_k=-1, save_last=True),
}


@pytest.mark.parametrize("saver, version", [*((saver, None) for saver in SAVERS), ("the latest", "fixed")])
def test_the_last_starts_folder_has_the_checkpoints_and_rows_of_the_whole_run(tmp_path, saver, version):
    def script(root, *at):
        logger = pl.loggers.CSVLogger(root, version=version, flush_logs_every_n_steps=1)
        started(root, own := SAVERS[saver](), at=at, every=7, logger=logger)
        steps = {path.name: torch.load(path)["global_step"] for path in Path(own.dirpath).iterdir()}
        return steps, Path(own.best_model_path).name, logged_rows(logger)

    whole = script(tmp_path / "whole")
    for step in (11, 16):
        with pytest.raises(Killed):
            script(tmp_path, step, kill)
    first_folder = sorted(tmp_path.glob("lightning_logs/version_0/checkpoints/*"))
    assert script(tmp_path) == whole and len(whole[2]) == 4
    assert script(tmp_path) == whole, "the finished fit"
    assert sorted(tmp_path.glob("lightning_logs/version_0/checkpoints/*")) == first_folder


def test_a_checkpoint_in_the_new_folder_is_not_written_through_its_link(tmp_path):
    class InPlace(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).parent.mkdir(exist_ok=True)
            torch.save(checkpoint, path)  # as Lightning's own, where the temporary folder is on another device

    killed(tmp_path, ModelCheckpoint(tmp_path / "first", "own"), plugins=[InPlace()])
    started(tmp_path, ModelCheckpoint(tmp_path / "second", "own"), plugins=[InPlace()])
    assert [torch.load(tmp_path / name / "own.ckpt")["global_step"] for name in ("first", "second")] == [5, 20]


def test_the_config_file_of_lightning_cli_does_not_bar_the_next_start(tmp_path, monkeypatch):
    class Module(Net):
        def __init__(self, scale: float = 1.0, note: str = ""):
            super().__init__(scale=scale, note=note)

    def script(*at, scale=1.0, job="job"):
        start_again()
        callbacks = [hook := AtStep(*at), Deterministic(autoresume=tmp_path / job, autoresume_every=3)]
        defaults = QUIET | {"logger": False, "max_epochs": 2, "default_root_dir": str(tmp_path), "callbacks": callbacks}
        cli = lightning_cli(Module, trainer_defaults=defaults, args=[f"--model.scale={scale}"], run=False)
        cli.trainer.fit(cli.model, loader())
        return hook.steps()[0]

    lightning_cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for step in (1, 8):  # before the first save, and after it
        with pytest.raises(Killed):
            script(step, kill)
    with pytest.raises(FolderError):
        script(scale=2.0)
    assert "scale: 1.0" in (tmp_path / "config.yaml").read_text()
    assert script() == 6
    with pytest.raises(RuntimeError, match="to NOT exist"):
        script(job="another job")


def test_groups_that_fine_tuning_has_added_are_no_other_configuration(tmp_path):
    class Unfreezes(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, net):
            self.freeze(net.layers[0])

        def finetune_function(self, net, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(net.layers[0], optimizer)

    class Head(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.layers[2].parameters())

    def script(root, *at):
        start_again()
        callbacks = [hook := AtStep(*at), Unfreezes(), Deterministic(autoresume=root, autoresume_every=3)]
        trainer = pl.Trainer(callbacks=callbacks, max_epochs=3, logger=False, enable_checkpointing=False, **QUIET)
        trainer.fit(net := Head(), loader())
        return digest(net), hook.steps()[0]

    with pytest.raises(Killed):
        script(tmp_path, 8, kill)
    assert script(tmp_path) == (script(tmp_path / "whole")[0], 6)


def test_a_strategy_that_loads_after_its_setup_goes_on(tmp_path, whole):
    class LoadsLate(pl.strategies.SingleDeviceStrategy):
        restore_checkpoint_after_setup = True  # as those of FSDP and DeepSpeed

    killed(tmp_path, strategy=LoadsLate())
    again = started(tmp_path, strategy=LoadsLate())
    assert (again.weights, again.steps[0]) == (whole.weights, 6)


def test_a_finished_fit_meets_any_requirement_and_a_stopped_one_does_not(tmp_path):
    options = {"require": "verified"}
    with pytest.raises(SystemExit):
        started(tmp_path, at=(7, lambda _: os.kill(os.getpid(), signal.SIGTERM)), options=options)
    with pytest.raises(RuntimeError, match='but require="verified"'):
        started(tmp_path, options=options)
    started(tmp_path)
    assert started(tmp_path, options=options).report.status == "restored"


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
