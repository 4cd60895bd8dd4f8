"""A deliberate change is accepted once, and the script that makes it is then verified like any other."""

import json
import os
from functools import partial

import pytest
from torch.utils.data import DataLoader

from lightning_det.cli import main
from tests.core.test_divergence import diverge
from tests.core.test_good_runs import ours
from tests.support.data import Rows
from tests.support.faults import STEP, Faulty
from tests.support.model import Model
from tests.support.runs import Recipe, train

SHORT = {"max_epochs": 2}


class Halves(Faulty):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.005


def halved(branch="halved", fault=None):
    return Recipe(partial(Halves, fault), options={"branch": branch, "on_divergence": "raise"}, trainer=SHORT)


@pytest.fixture
def trunk(tmp_path):
    return train(tmp_path, Recipe(trainer=SHORT))


def test_a_change_is_offered_a_branch_accepted_once_and_then_verified(tmp_path, trunk, recwarn):
    assert "branch=" in str(diverge(tmp_path, halved(None), trunk.checkpoints[2]).report.divergence)
    first = train(tmp_path, halved(), "first", trunk.checkpoints[2])
    assert (first.report.status, first.weights == trunk.weights) == ("restored", False)
    assert "the branch 'halved' starts here" in first.report.reason
    for name, source in {"own checkpoint": first.checkpoints[0], "before its first": trunk.checkpoints[2]}.items():
        requeued = train(tmp_path, halved(), name, source)
        assert (requeued.report.status, requeued.weights) == ("verified", first.weights)
        assert diverge(tmp_path, halved(fault="grad"), source).report.divergence.step == STEP
    assert train(tmp_path, Recipe(trainer=SHORT), "trunk again", trunk.checkpoints[2]).report.status == "verified"
    assert not [warning for warning in ours(recwarn) if "is_due" not in warning]


def test_a_name_is_new_only_once_in_a_runs_past(tmp_path):
    source = train(tmp_path, halved("a")).checkpoints[0]
    diverge(tmp_path, halved("a", "grad"), source)
    source = train(tmp_path, halved("b"), "b", source).checkpoints[0]
    for name in ("a", "b", None):
        diverge(tmp_path, halved(name, "grad"), source)
    assert train(tmp_path, halved("c", "grad"), "c", source).report.status == "restored"


def test_other_data_may_start_a_branch(tmp_path, trunk):
    other = Recipe(train=partial(DataLoader, Rows(24), 4), options={"branch": "more data"}, trainer=SHORT)
    reports = [train(tmp_path, other, "other", trunk.checkpoints[at]).report for at in (2, -1)]
    assert [report.status for report in reports] == ["restored"] * 2


class NewHead(Model):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["last.weight"].zero_()


def test_other_weights_are_accepted_but_not_called_restored(tmp_path, trunk):
    with pytest.warns(UserWarning, match="begins with another param of last.weight"):
        run = train(tmp_path, Recipe(NewHead, options={"branch": "new head"}), "new", trunk.checkpoints[2], **SHORT)
    assert (run.report.status, run.report.divergence) == ("unverifiable", None)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may list any folder")
def test_only_a_new_branch_needs_to_list_the_ledger(tmp_path, trunk):
    [folder] = (tmp_path / "lightning_det").iterdir()
    folder.chmod(0o300)
    try:
        assert train(tmp_path, Recipe(trainer=SHORT), "plain", trunk.checkpoints[2]).report.status == "verified"
        with pytest.warns(UserWarning, match="cannot be listed"):
            assert train(tmp_path, halved(), "branch", trunk.checkpoints[2]).report.status == "unverifiable"
    finally:
        folder.chmod(0o700)


def test_show_and_diff_give_branches_by_name(tmp_path, trunk, capsys):
    paths = str(trunk.checkpoints[-1]), str(train(tmp_path, halved(), "first", trunk.checkpoints[2]).checkpoints[-1])
    capsys.readouterr()
    assert main(["show", "--json", paths[1]]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["branch"], [each["branch"] for each in shown["ledger"]["branches"]]) == ("halved", [None, "halved"])
    assert main(["show", str(tmp_path)]) == 0
    assert "2 halved" in capsys.readouterr().out
    assert main(["diff", *paths]) == 1
    assert " ".join(capsys.readouterr().out.split()).count("(branch halved)") == 1
