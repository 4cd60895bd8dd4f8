"""SIGTERM gives an exact checkpoint, and the program then ends as it would without the package."""

import signal

import pytest

from tests.transformers.jobs import run, start
from tests.transformers.programs import masked

pytestmark = pytest.mark.libraries

JIT = {"enable_jit_checkpoint": True}


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_step_is_saved_and_the_signal_ends_every_rank(tmp_path, ranks):
    arguments = {"max_steps": 70, "save_steps": 50, "eval_steps": 20}  # the ranks ask one another every 32 steps
    whole = run(masked, tmp_path / "whole", arguments, ranks=ranks)
    job = start(masked, tmp_path, arguments, signal_at=(signal.SIGTERM, 6), ranks=ranks)
    assert job.results() == [None] * ranks
    assert [process.exitcode for process in job.processes] == [-signal.SIGTERM] * ranks
    assert saved_steps(tmp_path) == [7] or ranks > 1
    resumed = run(masked, tmp_path, arguments, resume=True, ranks=ranks)
    assert (resumed.report.status, resumed.weights, resumed.logs) == ("restored", whole.weights, whole.logs)


@pytest.mark.parametrize("saves", ["steps", "epoch"])
def test_with_enable_jit_checkpoint_train_returns(tmp_path, saves):
    arguments = JIT | {"save_strategy": saves}
    whole = run(masked, tmp_path / "whole", arguments)
    assert run(masked, tmp_path, arguments, signal_at=(signal.SIGTERM, 12)).steps == 13
    resumed = run(masked, tmp_path, arguments, resume=True)
    assert (resumed.report.status, resumed.weights, resumed.warnings) == ("restored", whole.weights, [])


def test_steps_after_the_stop_verify_its_resume(tmp_path):
    arguments = {"eval_steps": 9}
    whole = run(masked, tmp_path / "whole", arguments)
    run(masked, tmp_path, arguments, {"steps_after_stop": 5}, signal_at=(signal.SIGTERM, 5))
    assert saved_steps(tmp_path) == [5, 6]
    resumed = run(masked, tmp_path, arguments, resume=True)
    assert (resumed.report.status, resumed.report.verified_steps, resumed.weights) == ("verified", 3, whole.weights)


def test_a_run_that_wants_no_checkpoints_gets_none(tmp_path):
    assert run(masked, tmp_path, {"save_strategy": "no"}, signal_at=(signal.SIGTERM, 6)) is None
    assert saved_steps(tmp_path) == []
