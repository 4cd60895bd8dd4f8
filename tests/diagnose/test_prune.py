"""`prune` deletes ledger files alone, and none that a checkpoint or a running job needs."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from lightning_det.cli import main
from tests.loop.script import Script
from tests.support.processes import REPOSITORY
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

BY_EPOCH = Recipe(save=AT_EPOCH_END)
pytestmark = pytest.mark.usefixtures("small_parts")


def files_in(root):
    return {path for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def prune(capsys):
    """Gives the files that are gone, which must be those that the command lists with and without `--yes`."""

    def run(root, *options):
        before = files_in(root)
        capsys.readouterr()
        assert main(["prune", str(root), *map(str, options), "--json"]) == 0
        listed = {file for each in json.loads(capsys.readouterr().out)["runs"] for file in each["files"]}
        assert files_in(root) == before
        assert main(["prune", str(root), *map(str, options), "--yes"]) == 0
        gone = before - files_in(root)
        assert set(map(str, gone)) == listed and all(file in capsys.readouterr().out for file in sorted(listed)[:1])
        return gone

    return run


def first_batches(files):
    return sorted({int(file.name.partition("-")[0]) for file in files})


@pytest.fixture
def whole(tmp_path):
    """Its checkpoints are at the steps 8 and 12."""
    run = train(tmp_path, BY_EPOCH)
    run.checkpoints[0].unlink()
    return run


def test_what_lies_before_the_oldest_checkpoint_goes(tmp_path, whole, prune):
    folder = next(tmp_path.rglob("rank0"))
    for name in ("notes.txt", "000000000001-2.ledger.bak"):
        (folder / name).write_text("mine")
    gone = prune(tmp_path)
    assert first_batches(gone) == list(range(7)) and {file.suffix for file in gone} == {".ledger"}
    assert not prune(tmp_path)
    assert train(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0]).report.verified_steps == 4
    assert main(["show", str(tmp_path)]) == main(["diff", str(tmp_path), str(tmp_path)]) == 0


def test_a_file_that_is_not_what_its_name_says_stays_with_all_after_it(tmp_path, whole, prune):
    next(tmp_path.rglob("000000000003-*")).write_text("mine")
    assert first_batches(prune(tmp_path)) == [0, 1, 2]


def test_a_run_without_a_checkpoint_in_sight_stays_whole(tmp_path, whole, prune):
    train(tmp_path, replace(BY_EPOCH, save=None, seed=2))
    assert not prune(tmp_path / "lightning_det")
    gone = prune(tmp_path / "lightning_det", "--checkpoints", tmp_path / "whole")
    assert len({file.parent for file in gone}) == 1


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


def nest(path):
    torch.save({"a": {"b": [torch.load(path, weights_only=True)]}}, path)


def link(path):
    far = path.parents[2] / "far"
    far.mkdir()
    path.rename(far / "kept")
    (path.parent / "link").symlink_to(far)
    (far / "back").symlink_to(path.parents[1])


@pytest.mark.parametrize(
    ("disguise", "batches"), [(cut, 0), (nest, 0), (link, 3), (lambda path: path.rename(path.with_name(".tmp")), 3)]
)
def test_a_checkpoint_counts_whatever_its_name_place_or_state(tmp_path, prune, disguise, batches):
    disguise(train(root := tmp_path / "root", BY_EPOCH).checkpoints[0])
    assert first_batches(prune(root)) == list(range(batches))


@pytest.mark.filterwarnings("ignore")
def test_a_loops_state_counts_in_a_sharded_folder_too(tmp_path, prune):
    Script(tmp_path).run()
    dcp.save(torch.load(tmp_path / "step 1", weights_only=True)["loop"], checkpoint_id=tmp_path / "sharded")
    for path in {*tmp_path.glob("step *"), *tmp_path.glob("epoch *")} - {tmp_path / "epoch 1"}:
        path.unlink()
    assert not prune(tmp_path / "ledger", "--checkpoints", tmp_path)
    shutil.rmtree(tmp_path / "sharded")
    assert prune(tmp_path / "ledger", "--checkpoints", tmp_path)
    assert Script(tmp_path).run("epoch 1").report.verified_steps == 4


def test_a_running_resume_keeps_its_reference_when_its_checkpoint_is_gone(tmp_path, prune):
    whole = train(tmp_path, BY_EPOCH)
    resumed = prepare(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0])
    gone = set()

    def prune_in_each_step(*_):
        shutil.rmtree(whole.folder, ignore_errors=True)
        gone.update(prune(tmp_path))

    resumed.model.on_before_backward = prune_in_each_step
    resumed.fit()
    assert (resumed.report.status, resumed.report.verified_steps) == ("verified", 8)
    assert len({file.parent for file in gone}) == 2
    assert train(tmp_path, BY_EPOCH, "again", resumed.checkpoints[0]).report.verified_steps == 4


def test_the_verdict_and_the_tree_outlast_it(tmp_path, whole, prune, capsys):
    resumed = train(tmp_path, BY_EPOCH, "resumed", whole.checkpoints[0], max_epochs=5)
    for path in [*whole.checkpoints, *resumed.checkpoints[:-1]]:
        path.unlink()
    prune(tmp_path)
    assert len(list(tmp_path.rglob("*.ledger"))) == 2
    capsys.readouterr()
    assert main(["show", str(tmp_path), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["runs"][0]["branches"]
    assert (second["parent"], second["from_batch"], second["resume"]["status"]) == (first["name"], 8, "verified")


def test_a_branchs_first_run_stays_while_its_checkpoint_does(tmp_path, whole, prune):
    branch = replace(BY_EPOCH, options={"branch": "other"})
    train(tmp_path, branch, "first", whole.checkpoints[0])
    prune(tmp_path)
    assert train(tmp_path, branch, "second", whole.checkpoints[0]).report.verified_steps == 4


def test_a_released_ledger_is_cut_at_its_checkpoint(tmp_path, prune):
    root = shutil.copytree(REPOSITORY / "tests/formats/format2_hooks/workers", tmp_path / "run")
    for name in {path.name for path in root.glob("*.ckpt")} - {"third_epoch.ckpt"}:
        (root / name).unlink()
    assert first_batches(prune(root)) == [0, 1, 4, 8]


@pytest.mark.parametrize("arguments", [["{}/whole"], ["{}/absent"], ["{}", "--checkpoints", "{}/absent"], [""]])
def test_a_wrong_folder_deletes_nothing(tmp_path, whole, arguments):
    before = files_in(tmp_path)
    assert main(["prune", *(each.format(tmp_path) for each in arguments), "--yes"]) == 2
    assert files_in(tmp_path) == before
