"""What lies in the Trainer's folders, and resumes from folders that are not as they should be."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from transformers import Trainer, TrainerCallback

from tests.transformers.jobs import run
from tests.transformers.programs import Shuffled, collator, masked, rows

pytestmark = pytest.mark.libraries


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    return folder, run(masked, folder)


@pytest.fixture
def whole(recorded, tmp_path):
    """Its checkpoints, up to that of step 15, and its ledger lie in `tmp_path`."""
    shutil.copytree(recorded[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoint-2?"))
    return recorded[1]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_entry_is_one_plain_file_and_nothing_of_ours_goes_to_the_hub(recorded, tmp_path):
    folder = recorded[0]
    run(masked, tmp_path, options=None)
    added = files_in(folder) - files_in(tmp_path)
    assert {name for name in added if name.startswith("checkpoint-5/")} == {"checkpoint-5/lightning_det.pt"}
    assert "lightning_det" in torch.load(folder / "checkpoint-5/lightning_det.pt", weights_only=True)
    assert any(name.endswith(".ledger") for name in added)
    assert list(filter_repo_objects(added, ignore_patterns=["_*", "checkpoint-*"])) == []


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("damage", "name", "resume"),
    [(Path.unlink, "trainer_state.json", True), (halve, "trainer_state.json", 15), (halve, "lightning_det.pt", True)],
)
def test_a_half_written_folder_is_passed_over(whole, tmp_path, damage, name, resume):
    damage(tmp_path / "checkpoint-15" / name)
    resumed = run(masked, tmp_path, resume=resume)
    assert (resumed.report.status, resumed.report.verified_steps, resumed.weights) == ("verified", 14, whole.weights)
    [warning] = resumed.warnings
    assert "checkpoint-15 is half written" in warning and warning.endswith("checkpoint-10.")


def test_a_kill_in_the_first_save_starts_the_run_again_but_another_folder_is_refused(whole, tmp_path):
    (tmp_path / "checkpoint-5/trainer_state.json").unlink()
    refused = run(masked, tmp_path / "elsewhere", resume=str(tmp_path / "checkpoint-5"))
    assert "no earlier checkpoint" in str(refused.error)
    again = run(masked, tmp_path, resume=5)
    assert again.weights == whole.weights and "starts from step 0" in again.warnings[0]


def test_the_ledger_is_found_beside_a_checkpoint_in_another_folder(whole, tmp_path):
    resumed = run(masked, tmp_path / "new", resume=str(tmp_path / "checkpoint-15"))
    assert (resumed.report.status, resumed.weights) == ("verified", whole.weights)


def other_data(arguments):
    return masked(arguments, train_dataset=rows()[::-1])


def test_a_run_that_diverges_overwrites_no_checkpoint(whole, tmp_path):
    before = (tmp_path / "checkpoint-15/model.safetensors").read_bytes()
    resumed = run(other_data, tmp_path, resume=10)
    assert "step 10" in str(resumed.error) and "batch['attention_mask']" in str(resumed.error)
    assert (tmp_path / "checkpoint-15/model.safetensors").read_bytes() == before


def without_draws(arguments):
    plain = collator()
    plain.mlm = False
    return masked(arguments, data_collator=plain)


def stream_in_order(arguments):
    trainer = without_draws(arguments)
    trainer.train_dataset = InOrder(120)
    return trainer


class InOrder(Shuffled):
    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("program", [without_draws, stream_in_order])
def test_a_checkpoint_made_without_us_resumes_as_the_trainer_would(tmp_path, program):
    run(program, tmp_path, options=None, signal_at=(signal.SIGKILL, 17))
    stock = run(program, tmp_path / "stock", options=None, resume=str(tmp_path / "checkpoint-15"))
    resumed = run(program, tmp_path, resume=15)
    assert (resumed.report.status, resumed.steps) == ("unverifiable", 24)
    assert "saved without lightning_det" in resumed.warnings[0]
    first_losses = [next(log for log in each.logs if log["step"] == 16) for each in (stock, resumed)]
    assert first_losses[0] == first_losses[1]
    later = run(program, tmp_path, resume=20)
    assert (later.report.status, later.weights) == ("verified", resumed.weights)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, "batch size was 4 and is 2"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
    ],
)
def test_other_batches_train_on_and_say_why(whole, tmp_path, arguments, reason):
    resumed = run(masked, tmp_path, arguments, resume=15)
    assert (resumed.report.status, resumed.steps, resumed.error) == ("unverifiable", 24, None)
    assert reason in resumed.report.reason


class SavesByItself(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 6:
            self.trainer._save_checkpoint(model, None)


def saving_by_itself(arguments):
    trainer = masked(arguments, callbacks=[callback := SavesByItself()])
    callback.trainer = trainer
    return trainer


def test_a_save_inside_a_step_claims_nothing(tmp_path):
    run(saving_by_itself, tmp_path)
    resumed = run(saving_by_itself, tmp_path, resume=6)
    assert (resumed.report.status, resumed.steps) == ("unverifiable", 24)
    assert "control.should_save" in resumed.report.reason


class SavesNothing(Trainer):
    def _save_checkpoint(self, model, trial):
        pass


def test_a_folder_that_is_not_written_again_stays_whole(whole, tmp_path):
    before = files_in(tmp_path / "checkpoint-15")
    run(partial(masked, kind=SavesNothing), tmp_path)
    assert files_in(tmp_path / "checkpoint-15") == before


class DiesWhileSaving(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_folder_that_is_killed_while_it_is_written_again_is_passed_over(whole, tmp_path):
    assert run(partial(masked, kind=DiesWhileSaving), tmp_path, resume=10) is None
    resumed = run(masked, tmp_path, resume=True)
    assert "checkpoint-15 is half written" in resumed.warnings[0] and resumed.weights == whole.weights


class Collects(TrainerCallback):
    def __init__(self):
        self.notes = []

    def on_step_end(self, args, state, control, **_):
        self.notes.append(f"private text {state.global_step}")


def collecting(arguments):
    return masked(arguments, callbacks=[Collects()])


def test_text_stays_out_and_is_missed_unless_it_is_tracked(tmp_path):
    first = run(collecting, tmp_path)
    assert 'attach(trainer, track=["Collects.notes"])' in first.warnings[0]
    assert b"private text" not in (tmp_path / "checkpoint-5/lightning_det.pt").read_bytes()
    report = run(collecting, tmp_path, resume=20).report
    assert (report.status, report.lost) == ("partial", ["Collects.notes"])
    options = {"track": ["Collects.notes"]}
    run(collecting, tmp_path / "tracked", options=options)
    assert b"private text" in (tmp_path / "tracked/checkpoint-5/lightning_det.pt").read_bytes()
    assert run(collecting, tmp_path / "tracked", options=options, resume=20).report.status == "verified"
