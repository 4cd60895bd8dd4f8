"""A local folder under the rules of Mountpoint for S3: a file is written once, and its first sync ends it."""

import errno
import io
import os
import shutil
from functools import partial

import pytest

from lightning_det import DivergenceError
from lightning_det.cli import main
from lightning_det.ledger import files, writer
from tests.support.faults import Faulty
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

BY_EPOCH = Recipe(save=AT_EPOCH_END)
pytestmark = pytest.mark.filterwarnings("error:lightning_det")


class Upload(io.FileIO):
    """Its bytes show only once it has ended."""

    def __init__(self, path, mode, buffering):
        if os.path.exists(path):
            raise PermissionError(errno.EPERM, "no overwriting")
        super().__init__(path, mode)
        self.waiting = b""

    def write(self, data):
        if self.waiting is None:
            raise PermissionError(errno.EPERM, "the upload has ended")
        self.waiting += data
        return len(data)

    def fileno(self):
        """Asked for only to sync."""
        super().write(self.waiting or b"")
        self.waiting = None
        return super().fileno()

    def close(self):
        if not self.closed:
            self.fileno()
        super().close()


@pytest.fixture(autouse=True)
def mounted(monkeypatch):
    monkeypatch.setattr(files, "open", Upload, raising=False)


def test_verifies_and_catches_a_difference(tmp_path):
    source = train(tmp_path, BY_EPOCH).checkpoints[0]
    assert list(tmp_path.rglob("*.ledger.*"))  # the control: the mount has refused writes
    assert train(tmp_path, BY_EPOCH, "resumed", source).report.verified_steps == 8
    with pytest.raises(DivergenceError, match="step 6"):
        train(tmp_path, Recipe(partial(Faulty, "grad")), "diverged", source)
    assert main(["show", str(tmp_path)]) == 0


@pytest.mark.parametrize(("seconds", "status"), [(0, "verified"), (60, "restored")])
def test_steps_after_a_checkpoint_are_synced_for_a_node_that_dies(tmp_path, monkeypatch, seconds, status):
    monkeypatch.setattr(writer, "_SYNC_SECONDS", seconds)
    whole = prepare(tmp_path, BY_EPOCH, "whole")
    copies = []

    def copy_the_bucket(*_):
        if whole.trainer.global_step == 7:
            copies.append(shutil.copytree(tmp_path / "lightning_det", tmp_path / "later" / "lightning_det"))

    whole.model.on_before_backward = copy_the_bucket
    whole.fit()
    assert train(copies[0].parent, BY_EPOCH, "resumed", whole.checkpoints[0]).report.status == status
