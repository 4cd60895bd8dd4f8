import os
from functools import partial
from pathlib import Path

import pytest

import _lightning_det_entry

pytest.register_assert_rewrite("tests.diagnose.scripts")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty current folder, whose scripts find this checkout even if it is not installed."""
    paths = [str(Path(_lightning_det_entry.__file__).resolve().parent)]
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


@pytest.fixture
def replay(project, capsys):
    from tests.diagnose.scripts import run_replay

    return partial(run_replay, capsys)
