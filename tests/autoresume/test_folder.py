"""What a job keeps in its folder, what it goes back to, and which folders it refuses."""

import json
import os
import signal
import time

import pytest

from lightning_det import Deterministic
from lightning_det.autoresume.configuration import code_in
from lightning_det.autoresume.errors import FolderError
from tests.autoresume.program import Killed, Net, checkpoints, contents, fit, kill, start_again, started
from tests.support.processes import Job, on_ranks


@pytest.fixture
def job(tmp_path):
    """Killed, with saves of the steps 6 and 9."""
    with pytest.raises(Killed):
        started(tmp_path, at=(11, kill))
    return tmp_path


def test_it_keeps_two_saves_and_deletes_nothing_else(job):
    assert [path.name for path in checkpoints(job)] == ["000002-step-6.ckpt", "000003-step-9.ckpt"]
    names = ["last.ckpt", "fit-0/best.ckpt", "fit-0/000002-step-6.ckpt.copy", "fit-0/unfinished-thoughts"]
    for name in names:
        (job / "job" / name).write_text("mine")
    started(job)
    assert [path.name for path in checkpoints(job)] == ["000006-step-18.ckpt", "000007-step-20.ckpt", "best.ckpt"]
    assert all((job / "job" / name).read_text() == "mine" for name in names)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "cut short": lambda path: os.truncate(path, 1000),
    "one bit": flip_a_bit,
    "no manifest": lambda path: path.with_suffix(".json").unlink(),
    "half a manifest": lambda path: os.truncate(path.with_suffix(".json"), 20),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_it_goes_back_from_a_damaged_save(job, damage):
    DAMAGES[damage](checkpoints(job)[-1])
    with pytest.warns(UserWarning, match="step-9.ckpt is damaged"), pytest.raises(Killed):
        started(job, at=(10, kill))
    assert [path.name for path in checkpoints(job)] == ["000002-step-6.ckpt", "000004-step-9.ckpt"]
    assert started(job).weights == started(job / "whole").weights


def test_it_starts_anew_if_both_are_damaged(job):
    for path in checkpoints(job):
        flip_a_bit(path)
    with pytest.warns(UserWarning, match="starts anew"):
        assert started(job).steps == list(range(20))


CHANGES = {
    "the seed": lambda: (start_again(2), {})[1],
    "the model": lambda: {"net": Net(dropout=0.3)},
    "the optimizers": lambda: {"net": Net(rate=0.01)},
    "the data": lambda: {"data": 5},
    "hparams.scale": lambda: {"net": Net(scale=2.0)},
    "Trainer(max_epochs)": lambda: {"max_epochs": 5},
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_configuration_is_refused_and_nothing_is_touched(job, change):
    before = contents(job)
    start_again()
    with pytest.raises(FolderError) as raised:
        fit(job, **CHANGES[change]())
    assert f"it differs in {change}." in str(raised.value)
    assert contents(job) == before
    assert started(job).steps[0] == 9


def test_text_among_the_hyperparameters_may_change_and_is_not_in_the_configuration(job):
    start_again()
    assert fit(job, net=Net(note="runs/tuesday")).steps[0] == 9
    assert "tuesday" not in (job / "job" / "fit-0" / "configuration.json").read_text()


def test_comments_and_layout_of_the_script_may_change_but_not_its_code():
    code = code_in(b"train(loss='l1')")
    assert code_in(b'# The first try.\ntrain(\n    loss="l1",\n)\n') == code
    assert code_in(b"train(loss='l2')") != code != code_in(b"train(loss=")


def test_without_its_configuration_a_finished_fit_can_be_extended(tmp_path):
    started(tmp_path)
    (tmp_path / "job" / "fit-0" / "configuration.json").unlink()
    longer = started(tmp_path, max_epochs=5)
    assert (longer.steps[0], longer.weights) == (20, started(tmp_path / "whole", max_epochs=5).weights)
    assert started(tmp_path, max_epochs=5).steps == []


def test_a_newer_format_is_refused(job):
    manifest = checkpoints(job)[-1].with_suffix(".json")
    assert json.loads(manifest.read_text()).keys() == {"version", "final", "files", "notes"}
    manifest.write_text('{"version": 2}')
    with pytest.raises(FolderError, match="newer"):
        started(job)


def _wait_in_step(root):
    started(root, at=(7, lambda _: ((root / "waiting").touch(), time.sleep(200))))


def test_a_live_job_keeps_others_out_until_it_is_killed(tmp_path):
    live = Job(1, _wait_in_step, tmp_path)
    try:
        while not (tmp_path / "waiting").exists():
            assert live.processes[0].is_alive()
            time.sleep(0.02)
        before = contents(tmp_path)
        with pytest.raises(FolderError, match="another job is running"):
            started(tmp_path)
        assert contents(tmp_path) == before
    finally:
        live.kill()
    assert started(tmp_path).steps[0] == 6


def _on_rank(root, every, signal_at=None, rate=0.05):
    """Rank 2's clock runs ten times as fast."""
    rank = int(os.environ["LOCAL_RANK"])
    clock = time.monotonic
    if rank == 2:
        time.monotonic = lambda: 10 * clock()
    at = (signal_at, lambda _: rank == 1 and os.kill(os.getpid(), signal.SIGTERM))
    start_again()
    try:
        fitted = fit(root, every=every, at=at, net=Net(rate), devices=3, strategy="ddp", max_epochs=8)
    except (FolderError, SystemExit) as error:
        return type(error).__name__
    return fitted.weights, fitted.steps[0]


@pytest.mark.slow
def test_ranks_agree_on_saves_by_time_on_a_stop_and_on_a_refusal(tmp_path):
    [(weights, _), *_] = on_ranks(_on_rank, tmp_path / "whole", "1h")
    assert on_ranks(_on_rank, tmp_path, "0.05s", 10) == ["SIGTERMException"] * 3
    assert len(checkpoints(tmp_path)) == 2
    assert on_ranks(_on_rank, tmp_path, "0.05s", None, 0.01) == ["FolderError"] * 3
    step = int(checkpoints(tmp_path)[-1].stem.rpartition("-")[2])
    assert step > 10 and on_ranks(_on_rank, tmp_path, "0.05s") == [(weights, step)] * 3


@pytest.mark.parametrize("folder", ["", 3, "s3://bucket/job", __file__])
def test_a_bad_folder_fails_at_construction(folder):
    with pytest.raises(ValueError, match="needs a folder"):
        Deterministic(autoresume=folder)


@pytest.mark.parametrize("every", [0, -1, 1.5, True, "0m", "15 minutes", None])
def test_a_bad_interval_fails_at_construction(every):
    with pytest.raises(ValueError, match="in steps, as 500, or as a time"):
        Deterministic(autoresume_every=every)
