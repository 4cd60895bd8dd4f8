"""What `replay` settles before it runs a script: the step, its branch, and the checkpoint to start from."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.replay.starts import nearest_checkpoint
from lightning_det.diagnose.replay.target import find_target
from lightning_det.diagnose.stored.paths import open_run
from tests.support.runs import Recipe, SaveIn, train

RECIPE = Recipe(save={"every_n_train_steps": 2}, trainer={"max_steps": 6})


def nearest(run, step, root):
    target = find_target(open_run(str(run), [])[0], step)
    found = nearest_checkpoint(target.history, target.step, target.batch, [str(root)])
    return found and Path(found)


def test_the_nearest_checkpoint_is_of_this_run_and_branch(tmp_path):
    first = train(tmp_path / "a", RECIPE)
    train(tmp_path / "other", replace(RECIPE, save={"every_n_train_steps": 1}))
    (tmp_path / "a" / "half-written.ckpt").write_bytes(first.checkpoints[0].read_bytes()[:999])
    at_2, at_4, _ = first.checkpoints
    assert [nearest(tmp_path / "a", step, tmp_path) for step in range(6)] == [None, None, at_2, at_2, at_4, at_4]

    train(tmp_path / "a", replace(RECIPE, save=None), "cut short", at_2, max_steps=3)
    assert nearest(tmp_path / "a", 5, tmp_path) == at_4
    train(tmp_path / "a", replace(RECIPE, save=None, options={"branch": "changed"}), "branch", at_2, max_steps=5)
    assert [nearest(run, 4, tmp_path) for run in (tmp_path / "a", at_2)] == [at_2, at_4]
    with pytest.raises(CannotTellError, match=r"never reached: the ledger has steps 0 to 4\. Another branch has it"):
        nearest(tmp_path / "a", 5, tmp_path)


def test_a_checkpoint_within_a_step_is_too_late_for_it(tmp_path):
    recipe = replace(RECIPE, save=None, callbacks=lambda: [SaveIn("on_train_batch_end")])
    run = train(tmp_path, recipe, max_steps=2, accumulate_grad_batches=2)
    assert [nearest(tmp_path, step, tmp_path) for step in (0, 1)] == [None, run.checkpoints[1]]


def test_what_cannot_be_replayed_gets_the_cause_and_the_way_out(replay, project):
    run, other = train(project / "a", RECIPE), train(project / "b", RECIPE)
    alone = shutil.copy(run.checkpoints[0], project.parent / "alone.ckpt")
    shutil.copytree(project / "a", project / "damaged")
    (part := max((project / "damaged").rglob("*.ledger"))).write_bytes(b"?" + part.read_bytes()[1:])
    for arguments, path, reason in [
        ([6], "a", "never reached: the ledger has steps 0 to 5. Give a step"),
        ([3], alone, "is missing, so no step can be compared. Give its folder with --ledger-dir"),
        ([3], "a/whole", "holds no ledger"),
        ([3], "damaged", f"{part.name} is damaged"),
        ([3, "--checkpoint", other.checkpoints[0]], "a", "belongs to another run"),
        ([3, "--checkpoint", run.checkpoints[1]], "a", "saved at step 4, after the start of step 3. Give another"),
        ([3, "--checkpoint", "absent.ckpt"], "a", "does not exist"),
        ([3, "--save", "absent/step.pt"], "a", "cannot save"),
    ]:
        replayed = replay(*arguments, run=path)
        assert replayed.status == 2 and reason in replayed.outcome["error"] and "Run 1" not in replayed.errors, replayed
    Path("train.py").write_text("open('a/result', 'w')")
    replayed = replay(3, "--checkpoint", run.checkpoints[0], run="a")
    assert replayed.status == 2 and "the script ended without training" in replayed.outcome["error"]
    assert not Path("a/result").exists()
