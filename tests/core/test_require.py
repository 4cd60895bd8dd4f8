"""`require`: a run that returns has reached it, and one that cannot stops as soon as that is known."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from lightning_det import Deterministic, DivergenceError
from tests.loop.script import Script
from tests.support.faults import Faulty
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

BY_EPOCH = Recipe(save=AT_EPOCH_END)
pytestmark = pytest.mark.filterwarnings("ignore:lightning_det")


def requiring(level, recipe=BY_EPOCH, **options):
    return replace(recipe, options={"require": level, **options})


def steps_of(run):
    return sum(event[0].startswith("training_step") for event in run.model.journal)


def refused(root, recipe, source, status, **overrides):
    run = prepare(root, recipe, "resumed", source, **overrides)
    with pytest.raises(RuntimeError, match=f'This resume is "{status}", but require=') as caught:
        run.fit()
    assert run.report.status == status and run.report.reason in str(caught.value)
    return run, caught.value


@pytest.mark.parametrize("level", ["verified", "restored"])
def test_a_fresh_run_and_a_verified_resume_pass(tmp_path, level):
    whole = train(tmp_path, requiring(level))
    resumed = train(tmp_path, requiring(level), "resumed", whole.checkpoints[0])
    assert (resumed.report.status, resumed.weights) == ("verified", whole.weights)


@pytest.mark.parametrize("level", ["verified", "restored"])
@pytest.mark.parametrize("cause", ["no ledger", "foreign checkpoint"])
def test_a_resume_without_proof_takes_no_step_and_saves_nothing(tmp_path, level, cause):
    whole = train(tmp_path, replace(BY_EPOCH, options={} if cause == "no ledger" else None))
    shutil.rmtree(tmp_path / "lightning_det", ignore_errors=True)
    saver = pl.callbacks.OnExceptionCheckpoint(tmp_path / "resumed")
    recipe = replace(requiring(level), callbacks=lambda: [saver])
    run, _ = refused(tmp_path, recipe, whole.checkpoints[0], "unverifiable")
    assert (steps_of(run), run.checkpoints) == (0, [])


def test_a_checkpoint_that_no_step_follows_is_only_restored(tmp_path):
    source = train(tmp_path, BY_EPOCH, max_epochs=1).checkpoints[0]
    run, _ = refused(tmp_path, requiring("verified"), source, "restored")
    assert steps_of(run) == 0
    assert train(tmp_path, requiring("restored"), "accepted", source).trainer.global_step == 12


def test_a_difference_that_would_only_warn_stops_the_run(tmp_path):
    source = train(tmp_path, BY_EPOCH).checkpoints[0]
    recipe = requiring("restored", replace(BY_EPOCH, model=partial(Faulty, "grad")), on_divergence="warn")
    run, error = refused(tmp_path, recipe, source, "diverged")
    assert isinstance(error.__cause__, DivergenceError) and steps_of(run) == 3


class Keeps(Model):
    """No checkpoint holds its text. With `collects` no step brings it back either."""

    def __init__(self, collects):
        super().__init__()
        self.collects = collects
        self.text = ""

    def training_step(self, batch, batch_idx):
        self.text = self.text * self.collects + f"at {self.global_step} "
        return super().training_step(batch, batch_idx)


def test_a_lost_value_stops_the_run_once_a_step_has_not_brought_it_back(tmp_path):
    recipe = requiring("restored", replace(BY_EPOCH, model=partial(Keeps, collects=True)))
    run, _ = refused(tmp_path, recipe, train(tmp_path, recipe).checkpoints[0], "partial")
    assert (run.report.lost, steps_of(run)) == (["text"], 1)


def test_a_value_that_the_first_step_brings_back_is_no_obstacle(tmp_path):
    recipe = requiring("verified", replace(BY_EPOCH, model=partial(Keeps, collects=False)))
    assert train(tmp_path, recipe, "resumed", train(tmp_path, recipe).checkpoints[0]).report.status == "verified"


def resume_without_one_ranks_ledger(root):
    ranks = {"strategy": "ddp", "devices": 2}
    whole = train(root, BY_EPOCH, **ranks)
    if torch.distributed.get_rank() == 1:
        shutil.rmtree(next(root.glob("lightning_det/*/*/rank1")))
    return steps_of(refused(root, requiring("restored"), whole.checkpoints[0], "unverifiable", **ranks)[0])


def test_all_ranks_stop_if_one_lacks_its_proof(tmp_path):
    assert on_ranks(resume_without_one_ranks_ledger, tmp_path, ranks=2) == [0, 0]


def test_a_loop_stops_before_its_first_step(tmp_path):
    Script(tmp_path).run()
    assert Script(tmp_path, require="verified").run("step 1").report.status == "verified"
    shutil.rmtree(tmp_path / "ledger")
    script = Script(tmp_path, require="verified")
    with pytest.raises(RuntimeError, match='This resume is "unverifiable"'):
        script.run("step 1")
    assert script.journal == []


@pytest.mark.parametrize("level", ["partial", True, "Verified"])
def test_another_level_is_refused(level):
    with pytest.raises(ValueError, match="require must be"):
        Deterministic(require=level)
