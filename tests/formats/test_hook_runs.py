"""Runs that release 0.2.0 began get back all that their epoch hooks had changed, and their training steps verify."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_det import DivergenceError
from tests.formats import epoch_code_loop, scheduled_loop
from tests.formats.data_runs import BATCHES, EPOCHS, SAVES
from tests.formats.hook_runs import STORED, Hooks, fit

FIXTURE = Path(__file__).parent / "format2_hooks"
RELEASED = json.loads((FIXTURE / "outcomes.json").read_text())
RELEASED_LOOP = {
    "weight": [
        -43.682817459106445,
        -12.7061767578125,
        -33.32374572753906,
        -58.38400840759277,
        -50.656455993652344,
        -53.16287612915039,
        -73.22731399536133,
    ],
    "rows": [0, 6, 2, 7, 4, 3, 1, 5],
}


def stored(program, tmp_path):
    return shutil.copytree(FIXTURE / program, tmp_path / program)


def assert_verified(result, outcome, name):
    reached, report = result
    assert (reached, report.status, report.verified_steps) == (outcome, "verified", EPOCHS * BATCHES - SAVES[name])


@pytest.mark.parametrize("name", STORED)
def test_what_epoch_hooks_changed_comes_back(tmp_path, name):
    root = stored("hooks", tmp_path)
    assert_verified(fit("hooks", root, root / f"{name}.ckpt", saves_in="first"), RELEASED["hooks"], name)


@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("program", ["stream", "workers", "persistent_workers"])
def test_a_stream_goes_on_and_so_does_a_second_resume(tmp_path, program, name):
    root = stored(program, tmp_path)
    assert_verified(fit(program, root, root / f"{name}.ckpt", saves_in="first"), RELEASED[program], name)
    assert_verified(fit(program, root, root / "first" / "late.ckpt", saves_in="second"), RELEASED[program], "late")


def test_the_two_steps_after_a_stop_verify(tmp_path):
    root = stored("stopped", tmp_path)
    outcome, report = fit("hooks", root, root / "stopped.ckpt")
    assert (outcome, report.status, report.verified_steps) == (RELEASED["hooks"], "verified", 2)


@pytest.mark.parametrize("name", STORED)
def test_a_loop_with_code_before_its_pass_goes_on_and_so_does_a_second_resume(tmp_path, name):
    root = shutil.copytree(FIXTURE.with_name("loop1_epoch_code"), tmp_path / "loop")
    assert_verified(epoch_code_loop.train(root, f"{name}.ckpt", saves_in="first"), RELEASED_LOOP, name)
    assert_verified(epoch_code_loop.train(root, "first/late.ckpt", saves_in="second"), RELEASED_LOOP, "late")


@pytest.mark.filterwarnings("error:lightning_det")
def test_a_second_resume_in_the_epoch_of_the_upgrade_keeps_the_scheduler_and_an_identifier(tmp_path):
    root = shutil.copytree(FIXTURE.with_name("loop1_scheduled"), tmp_path / "loop")
    for name, done in scheduled_loop.SAVES.items():
        outcome, report = scheduled_loop.train(root, f"{name}.ckpt")
        assert outcome == {"weight": [-162.0, -102.25], "scheduler": 12}
        assert (report.status, report.verified_steps) == ("verified", scheduled_loop.STEPS - done)
    _, entry = torch.load(root / "late.ckpt")["loop"]["lightning_det_loop"]
    [phase] = [saved for saved in entry["ranks"][0]["now"]["user_state"]["now"] if saved["name"] == "phase"]
    assert "value" in phase


@pytest.mark.parametrize(("folder", "name"), [("hooks", "third_epoch"), ("stopped", "stopped")])
def test_another_epoch_hook_would_fail_to_verify(tmp_path, monkeypatch, folder, name):
    monkeypatch.setattr(Hooks, "on_train_epoch_end", lambda self: None)
    root = stored(folder, tmp_path)
    with pytest.raises(DivergenceError, match="differs from the recorded one"):
        fit("hooks", root, root / f"{name}.ckpt", saves_in="first")
