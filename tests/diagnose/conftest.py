import os
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import _lightning_det_entry

pytest.register_assert_rewrite("tests.diagnose.scripts")
_GROUPS = ("lightning.pytorch.callbacks_factory", "pytorch_lightning.callbacks_factory")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder, whose scripts find this checkout and its entry point even if it is not installed."""
    paths = [str(Path(_lightning_det_entry.__file__).resolve().parent)]
    if not entry_points(group=_GROUPS[0], name="lightning_det"):
        metadata = tmp_path / "site" / "lightning_det-0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lightning-det\nVersion: 0\n")
        entries = (f"[{group}]\nlightning_det = _lightning_det_entry:callbacks\n" for group in _GROUPS)
        (metadata / "entry_points.txt").write_text("".join(entries))
        paths.append(str(metadata.parent))
    paths += map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def check(project, capsys):
    from tests.diagnose.scripts import run_check

    return partial(run_check, capsys)
