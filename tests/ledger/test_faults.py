"""No fault of the ledger or the checkpoint's entry kills a run, or passes for a divergence or for proof."""

import os
import resource
import shutil
import signal
import warnings
from dataclasses import replace
from functools import partial

import pytest

from lightning_det import DivergenceError
from lightning_det.cli import main
from lightning_det.ledger.codec import Encoder, decode
from tests.support.data import shuffled
from tests.support.faults import Faulty, edit_checkpoint
from tests.support.namespace import pl
from tests.support.processes import Job, on_ranks
from tests.support.runs import AT_EPOCH_END, Recipe, assert_resumes, assert_same_ending, train

BY_EPOCH = Recipe(save=AT_EPOCH_END)


@pytest.fixture
def whole(tmp_path, small_parts):
    return train(tmp_path, BY_EPOCH)


def parts(root):
    return sorted(root.glob("lightning_det/*/*/rank0/*.ledger"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def swap_for_another_runs(path):
    root = path.parents[4] / "other"
    train(root, BY_EPOCH)
    shutil.copy(next(part for part in parts(root) if part.name == path.name), path)


FAULTS = {
    "flipped byte": (flip_a_byte, "is damaged"),
    "emptied": (lambda path: path.write_bytes(b""), "is damaged"),
    "text": (lambda path: path.write_text("version https://git-lfs"), "is damaged"),
    "deleted": (os.remove, "is missing"),
    "folder": (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
    "foreign": (swap_for_another_runs, "is foreign"),
}


@pytest.mark.parametrize("part", [4, 9], ids=["first part", "later part"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_reported_and_the_resume_is_still_exact(tmp_path, whole, fault, part):
    spoil, cause = FAULTS[fault]
    spoil(path := parts(tmp_path)[part])
    with pytest.warns(UserWarning, match=cause):
        resumed = train(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0])
    assert_same_ending(whole, resumed)
    assert (resumed.report.status, resumed.report.divergence) == ("unverifiable", None)
    assert f"{path} {cause}" in resumed.report.reason
    assert train(tmp_path, BY_EPOCH, "again", resumed.checkpoints[0]).report.status == "verified"


def test_a_missing_folder_is_reported(tmp_path, whole):
    shutil.rmtree(tmp_path / "lightning_det")
    with pytest.warns(UserWarning, match="is missing"):
        assert train(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0]).report.status == "unverifiable"


def test_a_torn_last_record_is_ignored(tmp_path, whole):
    last = parts(tmp_path)[-1]
    os.truncate(last, len(Encoder().start(decode(last.read_bytes()).header)) + 50)
    report = train(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0]).report
    assert (report.status, report.verified_steps) == ("verified", 7)


def test_a_copy_from_before_the_checkpoint_is_named(tmp_path):
    source = train(tmp_path, BY_EPOCH).checkpoints[1]
    [part] = parts(tmp_path)
    os.truncate(part, part.stat().st_size // 3)
    with pytest.warns(UserWarning, match="ends before the checkpoint was saved"):
        assert train(tmp_path, BY_EPOCH, "resumed", source).report.status == "unverifiable"


def test_the_files_grow_in_number_with_the_bytes_and_not_with_the_checkpoints(tmp_path, monkeypatch):
    assert (len(train(tmp_path, Recipe()).checkpoints), len(parts(tmp_path))) == (12, 1)
    monkeypatch.setattr("lightning_det.ledger.writer._PART_BYTES", parts(tmp_path)[0].stat().st_size // 2)
    assert_resumes(tmp_path / "long", Recipe(val=shuffled), every=2)
    assert len(list(min((tmp_path / "long").glob("lightning_det/*/*")).rglob("*.ledger"))) in (3, 4)


def test_an_unwritable_ledger_warns_once_and_training_goes_on(tmp_path, whole):
    (tmp_path / "file").touch()
    recipe = replace(BY_EPOCH, options={"ledger_dir": tmp_path / "file" / "ledger"})
    with pytest.warns(UserWarning, match=f"cannot write the ledger in {tmp_path}/file") as warned:
        blind = train(tmp_path, recipe, "blind")
    assert sum("lightning_det:" in str(warning.message) for warning in warned) == 1
    with pytest.warns(UserWarning, match="is missing"):
        resumed = train(tmp_path, BY_EPOCH, "resumed", blind.checkpoints[0])
    assert (resumed.report.status, resumed.weights, blind.weights) == ("unverifiable", whole.weights, whole.weights)


class FillsTheDisk(pl.Callback):
    """No file can grow in the steps from 2 to 6."""

    def on_train_batch_start(self, trainer, *_):
        limit = 0 if trainer.global_step in range(2, 7) else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def train_on_a_full_disk(root):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        run = train(root, Recipe(save={"every_n_train_steps": 8}, callbacks=lambda: [FillsTheDisk()]))
    return run.weights, [str(warning.message) for warning in warned if "lightning_det:" in str(warning.message)]


def test_a_disk_that_is_full_for_a_while_warns_once_and_loses_no_record(tmp_path, whole):
    [(weights, [warning])] = on_ranks(train_on_a_full_disk, full := tmp_path / "full", ranks=1)
    assert weights == whole.weights
    assert "File too large" in warning and "Free some space" in warning
    assert main(["diff", str(full), str(tmp_path)]) == 0
    assert train(full, BY_EPOCH, "resumed", full / "whole" / "0000.ckpt").report.verified_steps == 4


def test_a_checkpoint_without_the_package_resumes_with_one_warning(tmp_path):
    stock = train(tmp_path, replace(BY_EPOCH, options=None))
    with pytest.warns(UserWarning, match="0000.ckpt was saved without lightning_det") as warned:
        resumed = train(tmp_path, BY_EPOCH, "resumed", stock.checkpoints[0])
    assert sum("lightning_det:" in str(warning.message) for warning in warned) == 1
    assert (resumed.report.status, resumed.trainer.global_step) == ("unverifiable", 12)
    again = train(tmp_path, BY_EPOCH, "again", resumed.checkpoints[0])
    assert (again.report.status, again.weights) == ("verified", resumed.weights)


def test_stock_lightning_opens_our_checkpoint(tmp_path, whole):
    assert train(tmp_path, replace(BY_EPOCH, options=None), "stock", whole.checkpoints[0]).trainer.global_step == 12


@pytest.mark.parametrize("name", ["checkpoint", "fingerprint", "keys", "ledger", "unheard of"])
def test_a_newer_format_is_refused(tmp_path, whole, name):
    source = edit_checkpoint(whole.checkpoints[0], lambda saved: saved["lightning_det"]["formats"].update({name: 99}))
    with pytest.raises(RuntimeError, match=f"0000.ckpt has {name} format 99.*Upgrade"):
        train(tmp_path, BY_EPOCH, "resumed", source)


@pytest.mark.parametrize("ranks", [[], [None]])
def test_a_checkpoint_without_the_ranks_state_is_caught(tmp_path, whole, ranks):
    source = edit_checkpoint(whole.checkpoints[0], lambda saved: saved["lightning_det"].update(ranks=ranks))
    with pytest.raises(RuntimeError, match=r"0000.ckpt .*state of"):
        train(tmp_path, BY_EPOCH, "resumed", source)


@pytest.mark.parametrize("lost", ["formats", "seed", "ranks"])
def test_a_damaged_entry_is_refused_by_name(tmp_path, whole, lost):
    source = edit_checkpoint(whole.checkpoints[0], lambda saved: saved["lightning_det"].pop(lost))
    with pytest.raises(RuntimeError, match=rf"0000.ckpt .*{lost}"):
        train(tmp_path, BY_EPOCH, "resumed", source)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_folder_verifies(tmp_path, transfer):
    train(tmp_path / "here", BY_EPOCH)
    there = tmp_path / "là bas [1] #2 100%"
    transfer(tmp_path / "here", there)
    assert train(there, BY_EPOCH, "resumed", there / "whole" / "0000.ckpt").report.verified_steps == 8


def test_a_checkpoint_finds_its_ledger_from_another_root(tmp_path):
    source = train(tmp_path / "first job", BY_EPOCH).checkpoints[0]
    resumed = train(tmp_path / "second job", BY_EPOCH, "resumed", source)
    assert resumed.report.verified_steps == 8
    assert train(tmp_path / "third job", BY_EPOCH, "again", resumed.checkpoints[0]).report.verified_steps == 4


def test_last_verifies(tmp_path):
    saving = {"save_last": True, "every_n_train_steps": 5, "save_on_train_epoch_end": False}
    recipe = Recipe(callbacks=lambda: [pl.callbacks.ModelCheckpoint(tmp_path, **saving)])
    recipe.save, recipe.trainer = None, {"enable_checkpointing": True}
    whole = train(tmp_path, recipe)
    resumed = train(tmp_path, recipe, "resumed", "last")
    assert (resumed.report.status, resumed.report.verified_steps, resumed.weights) == ("verified", 2, whole.weights)


def outcome(root, name, seed, source=None, fault=None):
    try:
        run = train(root, replace(BY_EPOCH, seed=seed, model=partial(Faulty, fault)), name, source)
    except DivergenceError as error:
        return error.kind
    return run.report.status, run.weights


def test_jobs_that_share_a_folder_or_a_checkpoint_do_not_disturb_each_other(tmp_path):
    jobs = [Job(1, outcome, tmp_path, f"job{seed}", seed) for seed in (1, 2)]
    weights = [job.results()[0][1] for job in jobs]
    resumes = [(1, None), (1, None), (1, "grad"), (2, None)]
    jobs = [
        Job(1, outcome, tmp_path, f"resume{number}", seed, tmp_path / f"job{seed}" / "0000.ckpt", fault)
        for number, (seed, fault) in enumerate(resumes)
    ]
    first, second = (("verified", each) for each in weights)
    assert [job.results()[0] for job in jobs] == [first, first, "grad", second]
