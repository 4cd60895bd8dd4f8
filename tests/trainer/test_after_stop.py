"""The steps that follow a stop's checkpoint: they prove its resume, and leave no other trace."""

import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial

import fsspec
import pytest
import torch

from lightning_det.trainer.internals import after_stop
from tests.support.data import shuffled, validation
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import Recipe, prepare, train
from tests.support.signals import pythons_ctrl_c, slurm_variables, wait_until

BASE = Recipe(val=validation, save=None)  # four batches an epoch
terminate, ctrl_c = (partial(signal.raise_signal, number) for number in (signal.SIGTERM, signal.SIGINT))
FOR_EVER = 200


class At(pl.Callback):
    """Acts once, in a hook at a step."""

    def __init__(self, step, act, hook="on_before_backward"):
        self.step, self.act = step, act
        setattr(self, hook, self.strike)

    def strike(self, trainer, *arguments):
        if trainer.global_step == self.step and self.act and not trainer.sanity_checking:
            act, self.act = self.act, None
            act()


def stop(root, *callbacks, recipe=BASE, saves=True, ends=SystemExit, **trainer):
    savers = [pl.callbacks.OnExceptionCheckpoint(root)] * saves
    recipe = replace(recipe, callbacks=lambda: [*callbacks, *savers])
    run = prepare(root, recipe, "stopped", enable_checkpointing=bool(saves or recipe.save), **trainer)
    with pythons_ctrl_c(), pytest.raises(ends) as caught:
        run.fit()
    run.ending = caught.value
    return run


def resume(root, recipe=BASE, source="on_exception.ckpt"):
    resumed = train(root, recipe, "resumed", root / source)
    assert resumed.state == train(root, recipe).state
    return resumed.report.status, resumed.report.verified_steps


def saved_step(root, name="on_exception.ckpt"):
    return torch.load(root / name, weights_only=True)["global_step"]


@pytest.mark.parametrize(("steps", "status"), [(0, "restored"), (1, "verified"), (5, "verified")])
def test_so_many_steps_follow_across_an_epochs_end(tmp_path, steps, status):
    run = stop(tmp_path, At(2, terminate), recipe=replace(BASE, options={"steps_after_stop": steps}))
    assert (saved_step(tmp_path), run.trainer.global_step, resume(tmp_path)) == (3, 3 + steps, (status, steps))


class Forgets(Model):
    calls = 0

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch) * self.calls


def test_they_show_state_that_was_not_saved(tmp_path):
    recipe = replace(BASE, model=Forgets, options={"on_divergence": "warn"})
    stop(tmp_path, At(2, terminate), recipe=recipe)
    with pytest.warns(UserWarning, match="lightning_det"):
        assert train(tmp_path, recipe, "resumed", tmp_path / "on_exception.ckpt").report.status == "diverged"


def test_without_a_checkpoint_none_follow(tmp_path):
    assert stop(tmp_path, At(2, terminate), saves=False).trainer.global_step == 3


def test_they_follow_a_regular_checkpoint_of_the_last_step(tmp_path):
    run = stop(tmp_path, At(2, terminate), saves=False, recipe=replace(BASE, save={"every_n_train_steps": 3}))
    assert resume(tmp_path, source=run.checkpoints[-1]) == ("verified", 2)


@pytest.mark.parametrize(("limit", "step", "last"), [({"max_steps": 4}, 2, 4), ({"max_epochs": 1}, 2, 4), ({}, 11, 12)])
def test_they_never_reach_the_closing_hooks(tmp_path, limit, step, last):
    run = stop(tmp_path, At(step, terminate), **limit)
    assert (run.trainer.global_step, run.model.journal[-1][0] != "on_train_end") == (last, True)
    assert resume(tmp_path) == ("verified" if last > step + 1 else "restored", last - step - 1)


class Witness(pl.Callback):
    def __init__(self):
        self.events = []

    def on_train_batch_end(self, trainer, *arguments):
        assert not trainer.interrupted and trainer.received_sigterm == (trainer.global_step == 3)
        trainer.logger.log_metrics({"by hand": 1})
        trainer.save_checkpoint(trainer.output_folder / f"by-hand-{trainer.global_step}.ckpt")

    def on_exception(self, trainer, module, exception):
        self.events.append((type(exception).__name__, sys.exc_info()[1] is exception, trainer.interrupted))


class Finalised(pl.loggers.CSVLogger):
    def finalize(self, status):
        self.log_metrics({f"finalised as {status}": 1})
        super().finalize(status)


def traces(root, **options):
    saver = pl.callbacks.ModelCheckpoint(root / "best", monitor="step", mode="max", every_n_train_steps=1)
    recipe = replace(BASE, options=options or None, trainer={"log_every_n_steps": 1, "enable_progress_bar": True})
    run = stop(root, At(2, terminate), witness := Witness(), saver, recipe=recipe, logger=Finalised(root))
    files = sorted(str(path.relative_to(root)) for path in root.rglob("*.ckpt"))
    rows = [[bool(cell) for cell in row.split(",")] for row in next(root.rglob("*.csv")).read_text().splitlines()]
    ending = type(run.ending), run.ending.code, run.trainer.interrupted, run.trainer.received_sigterm
    return run.trainer.global_step, files, rows, os.path.basename(saver.best_model_path), witness.events, ending


def test_files_logs_hooks_and_exit_are_as_without_the_callback(tmp_path):
    (last, *ours), (stocks_last, *stock) = traces(tmp_path / "ours", steps_after_stop=2), traces(tmp_path / "stock")
    assert (last, stocks_last, ours) == (5, 3, stock)


def test_ctrl_c_exits_as_without_the_callback(tmp_path):
    runs = [
        stop(tmp_path / str(options), At(2, ctrl_c), recipe=replace(BASE, options=options)) for options in ({}, None)
    ]
    assert [(run.trainer.global_step, run.ending.code) for run in runs] == [(5, 1), (2, 1)]


class ExitsItself(pl.Callback):
    def on_exception(self, trainer, *arguments):
        trainer.save_checkpoint(trainer.output_folder.parent / "on_exception.ckpt")
        sys.exit(143)


def test_a_hook_may_choose_the_exit_status(tmp_path):
    assert stop(tmp_path, At(2, terminate), ExitsItself(), saves=False).ending.code == 143
    assert resume(tmp_path) == ("verified", 2)


def test_what_on_exception_draws_does_not_count(tmp_path):
    stop(tmp_path, At(2, terminate), At(3, partial(torch.rand, 3), "on_exception"))
    assert resume(tmp_path) == ("verified", 2)


class SavesAndExports(pl.Callback):
    def on_exception(self, trainer, module, exception):
        trainer.save_checkpoint(trainer.output_folder.parent / "on_exception.ckpt")
        module.last.bias.data.round_()


def test_none_follow_once_on_exception_has_changed_the_model(tmp_path):
    run = stop(tmp_path, At(2, terminate), SavesAndExports(), saves=False)
    assert (run.trainer.global_step, resume(tmp_path)) == (3, ("restored", 0))


class KeepsOne(pl.Callback):
    def __init__(self):
        self.latest = None

    def on_train_batch_end(self, trainer, *arguments):
        earlier, self.latest = self.latest, trainer.output_folder / f"{trainer.global_step}.pt"
        trainer.save_checkpoint(self.latest)
        if earlier:
            earlier.unlink()


def test_a_hook_cannot_delete_the_only_checkpoint(tmp_path):
    with pytest.warns(UserWarning, match=r"about to delete or move .*3\.pt"):
        run = stop(tmp_path, At(2, terminate), KeepsOne(), saves=False)
    assert [path.name for path in run.folder.iterdir()] == ["3.pt"]
    (run.folder / "3.pt").unlink()  # the guard ends with the fit


class SlowDisk(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        time.sleep(0.5)
        super().save_checkpoint(*arguments, **options)


def test_an_asynchronous_save_is_waited_for(tmp_path):
    found = []
    looks = At(3, lambda: found.extend(tmp_path.glob("*.ckpt")))
    stop(tmp_path, At(2, terminate), looks, plugins=[pl.plugins.AsyncCheckpointIO(SlowDisk())])
    assert (found, resume(tmp_path)) == ([tmp_path / "on_exception.ckpt"], ("verified", 2))


def test_a_save_after_the_exit_is_a_state_of_the_run(tmp_path):
    run = stop(tmp_path, At(2, terminate))
    run.trainer.save_checkpoint(tmp_path / "later.ckpt")
    assert (saved_step(tmp_path, "later.ckpt"), resume(tmp_path, source="later.ckpt")) == (5, ("restored", 0))


@pytest.mark.parametrize("send", [terminate, ctrl_c], ids=["SIGTERM", "Ctrl-C"])
def test_a_second_signal_ends_them_at_once(tmp_path, send):
    run = stop(tmp_path, At(2, send), At(4, send))
    assert (run.trainer.global_step, saved_step(tmp_path), resume(tmp_path)) == (4, 3, ("verified", 1))
    run.trainer.save_checkpoint(tmp_path / "later.ckpt")
    with pytest.warns(UserWarning, match="half-done step"):
        assert train(tmp_path, BASE, "later", tmp_path / "later.ckpt").report.status == "unverifiable"


@pytest.mark.parametrize("send", [terminate, ctrl_c], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_that_comes_twice_is_one(tmp_path, send):
    assert stop(tmp_path, At(2, send), At(2, send)).trainer.global_step == 5


def test_a_second_signal_spares_the_save(tmp_path):
    run = stop(tmp_path, At(2, ctrl_c), At(3, lambda: (time.sleep(0.3), ctrl_c()), "on_exception"))
    assert (run.trainer.global_step, resume(tmp_path)) == (3, ("restored", 0))


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path):
    assert stop(tmp_path, At(2, lambda: (ctrl_c(), time.sleep(0.3), ctrl_c()))).trainer.global_step == 2


def test_a_step_that_catches_the_interruption_is_not_recorded(tmp_path):
    def goes_another_way():
        try:
            terminate()
        except BaseException:
            torch.rand(1)

    stop(tmp_path, At(2, terminate), At(4, goes_another_way, "on_train_batch_start"))
    assert resume(tmp_path) == ("verified", 1)


def test_an_error_in_them_changes_no_ending(tmp_path):
    with pytest.warns(UserWarning, match="ended early on ZeroDivisionError"):
        stop(tmp_path, At(2, terminate), At(4, lambda: 1 / 0))
    assert (saved_step(tmp_path), resume(tmp_path)) == (3, ("verified", 1))


@pytest.mark.parametrize("hook", ["on_before_backward", "on_validation_batch_end"])
def test_the_time_limit_ends_what_is_stuck(tmp_path, monkeypatch, hook):
    monkeypatch.setattr(after_stop, "SECONDS", 2.5)
    run = stop(tmp_path, At(2, terminate), At(4, partial(time.sleep, FOR_EVER), hook))
    assert (run.trainer.global_step, resume(tmp_path)) == (4, ("verified", 1))


def test_steps_that_cannot_fit_are_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(after_stop, "SECONDS", 1.1)
    assert stop(tmp_path, At(0, lambda: (time.sleep(0.1), terminate()))).trainer.global_step == 1


def test_a_remote_ledger_has_them_before_the_requeue(tmp_path):
    """What `scontrol` finds is all that there may ever be."""
    os.environ.update(slurm_variables(tmp_path))
    recipe, memory = replace(BASE, options={"ledger_dir": f"memory://{tmp_path.name}"}), fsspec.filesystem("memory")
    requested, stored = [], {}

    class Looks(pl.Callback):
        def on_train_batch_start(self, trainer, *arguments):
            requested.append((tmp_path / "scontrol.called").exists())
            if requested[-1]:
                stored.update(memory.cat(tmp_path.name, recursive=True, on_error="omit"))
                raise ZeroDivisionError

    requeue = At(2, partial(signal.raise_signal, signal.SIGUSR1))
    stop(tmp_path, requeue, Looks(), recipe=recipe, saves=False, ends=ZeroDivisionError)
    memory.rm(tmp_path.name, recursive=True)
    memory.pipe(stored)
    assert (requested, train(tmp_path, recipe, "requeued").report.verified_steps) == ([False] * 5 + [True], 2)


def test_a_stuck_step_does_not_keep_the_job_from_its_requeue(tmp_path, monkeypatch):
    monkeypatch.setattr(after_stop, "SECONDS", 2)
    os.environ.update(slurm_variables(tmp_path))
    called = tmp_path / "scontrol.called"
    stuck = At(3, lambda: (wait_until(called.exists), terminate()))
    stop(tmp_path, At(2, partial(signal.raise_signal, signal.SIGUSR1)), stuck, saves=False)
    assert called.read_text() == "requeue 77\n"


class SwapsWeights(Model):
    def on_validation_start(self):
        self.last.bias.data *= 2

    def on_validation_end(self):
        self.last.bias.data /= 2


@pytest.mark.parametrize(("model", "batches"), [(Model, 1), (SwapsWeights, 6)])
def test_a_validation_is_interrupted_where_it_can_be_repeated(tmp_path, model, batches):
    recipe = replace(BASE, model=model, val=partial(shuffled, 24))
    journal = stop(tmp_path, At(4, terminate, "on_validation_batch_start"), recipe=recipe).model.journal
    before_save = journal[: torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["journal_length"]]
    assert sum(event[0].startswith("validation_step") for event in before_save) == batches
    assert resume(tmp_path, recipe) == ("verified", 2)
