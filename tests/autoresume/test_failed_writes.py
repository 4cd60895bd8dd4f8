"""Fails each file operation in turn, in a job that saves twice, is killed, and resumes.

A test takes FAULTS of the operations, others on each day. `make soak` takes all.
"""

import datetime
import os
import random
import shutil
import tempfile
import warnings

import pytest

from tests.autoresume.file_faults import KINDS, Faults
from tests.autoresume.program import Killed, checkpoints, kill, started
from tests.support.namespace import pl
from tests.support.processes import Job

FAULTS = int(os.environ.get("FAULTS", 2))
KILLED_AT = {"first start": 8, "resume": None}


class Journal(pl.Callback):
    """Notes each step that has ended, where no fault reaches."""

    def on_train_batch_end(self, trainer, *_):
        with open(f"{trainer.default_root_dir}.steps", "a") as file:
            print(trainer.global_step - 1, file=file)


def _start(root, killed_at, *fault):
    (root / "temporary").mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(root / "temporary")  # Lightning writes its checkpoint there first
    faults = Faults(root, *fault)
    faults.install()
    warnings.simplefilter("ignore")
    try:
        started(root, Journal(), at=(killed_at, kill), max_epochs=2)
    except Killed:
        pass
    except OSError:
        assert faults.has_struck and len(faults.operations) <= 2, "only a job that cannot take its lock may end"
    return faults.operations, faults.has_struck


def start(root, stage, *fault):
    return Job(1, _start, root, KILLED_AT[stage], *fault).results()[0]


def assert_goes_on(root, weights):
    journal = root.with_suffix(".steps")
    done_before = set(map(int, journal.read_text().split())) if journal.exists() else set()
    latest = max((int(path.stem.rpartition("-")[2]) for path in checkpoints(root)), default=0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        again = started(root, Journal(), max_epochs=2)
    assert not [each for each in warned if "ckpt is damaged" in str(each.message)]
    assert (again.weights, again.steps) == (weights, list(range(latest, 10)))
    assert again.report.status in ("fresh", "restored", "verified", "unverifiable")
    assert again.report.verified_steps <= len(done_before.intersection(again.steps))
    assert again.report.status != "verified" or again.report.verified_steps
    return latest, again.report.status


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", KILLED_AT)
def test_the_next_start_goes_on_to_the_same_weights(tmp_path, stage, kind):
    weights = started(tmp_path / "whole", max_epochs=2, options={"autoresume": None}).weights
    (before := tmp_path / "before").mkdir()
    before.with_suffix(".steps").touch()
    if stage == "resume":
        start(before, "first start")

    def copy(name):
        shutil.copy(before.with_suffix(".steps"), tmp_path / f"{name}.steps")
        return shutil.copytree(before, tmp_path / name)

    operations, _ = start(copy("counted"), stage)
    assert {"open", "write", "fsync", "os.rename", "os.mkdir", "os.rmdir"} <= set(operations)
    numbers = [number for number, name in enumerate(operations) if kind != "short write" or name == "write"]
    for number in random.Random(str(datetime.date.today())).sample(numbers, min(FAULTS, len(numbers))):
        print(f"{stage}: {kind} at {operations[number]}, operation {number} of {len(operations)}", end=" ")
        outcome = start(root := copy(str(number)), stage, kind, number)
        assert outcome[1] if kind == "full disk" else outcome is None
        latest, status = assert_goes_on(root, weights)
        print(f"-> step {latest}, {status}")
        assert stage == "first start" or latest >= 6, "a save was lost"


def test_a_torn_save_would_be_noticed(tmp_path):
    weights = started(tmp_path / "whole", max_epochs=2).weights
    start(root := tmp_path / "torn", "first start")
    os.truncate(checkpoints(root)[-1], 100)
    with pytest.raises(AssertionError):
        assert_goes_on(root, weights)
