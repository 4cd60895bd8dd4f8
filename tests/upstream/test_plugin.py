"""The plugin, tried on a small suite that polices its tests as Lightning's does."""

import re

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.slow
SUITE = """
import os, pytest, torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path):
    yield
    assert "HOROVOD_FUSION_THRESHOLD" not in os.environ and not (tmp_path / "lightning_det").exists()

def has_an_entry(folder):
    trainer = Trainer(default_root_dir=folder, accelerator="cpu", max_steps=2, limit_val_batches=0, logger=False)
    trainer.fit(BoringModel())
    trainer.save_checkpoint(folder / "run.ckpt")
    return "lightning_det" in torch.load(folder / "run.ckpt")

def test_added(tmp_path):
    assert has_an_entry(tmp_path)

@pytest.mark.parametrize("case", ["a", "b"])
def test_all_listed(tmp_path, case):
    assert not has_an_entry(tmp_path)

@pytest.mark.parametrize("case", ["a", "b"])
def test_one_listed(tmp_path, case):
    assert not has_an_entry(tmp_path)
"""


@pytest.mark.parametrize(
    ("options", "failed", "counts"),
    [([], "test_one_listed[b]", "1 failed, 1 passed, 3 xfailed"), (["--stock"], "test_added", "1 failed, 4 passed")],
    ids=["with the callback", "stock"],
)
def test_only_unlisted_failures_fail(tmp_path, options, failed, counts):
    (tmp_path / "test_theirs.py").write_text(SUITE)
    (tmp_path / "listed").write_text("# A comment\n::test_all_* By intent.\ntheirs.py::test_one_listed[a] By intent.\n")
    command = ["-m", "pytest", "-q", "-p", "tests.upstream.plugin", "--expected-failures=listed", *options]
    output = python(*command, cwd=tmp_path, succeeds=False)
    assert re.findall(r"^(?:FAILED|ERROR) \S+::(\S+)", output, re.MULTILINE) == [failed], output
    assert counts in output


def test_each_expected_failure_has_a_reason(tmp_path):
    from tests.upstream import plugin  # only now, as it imports a namespace that other tests do without

    assert all(plugin.read_expected_failures(plugin.EXPECTED_FAILURES).values())
    (bare := tmp_path / "listed").write_text("test_a Why.\ntest_b\n")
    with pytest.raises(pytest.UsageError, match=r"gives no reason for test_b$"):
        plugin.read_expected_failures(bare)
