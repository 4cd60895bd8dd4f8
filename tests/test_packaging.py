"""Installed outside the checkout, the package does its main job."""

import shutil
import subprocess
import sys

import pytest

from tests.support.processes import REPOSITORY, finish, python, start
from tests.support.scripts import assert_survives_a_kill
from tests.test_examples import DIGITS

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    """A copy, so that no earlier build can lend files to this one."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "examples", "tests")
    return shutil.copytree(REPOSITORY, tmp_path / "source", ignore=ignored)


def wheel(source):
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", source.parent, source)
    [built] = source.parent.glob("lightning_det-*-py3-none-any.whl")
    return built


def git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installs_and_resumes(tmp_path, source, package):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, package(source))
    shutil.rmtree(source)
    outside = {"PYTHONPATH": str(site)}
    assert str(site) in python("-c", "import lightning_det; print(lightning_det.__file__)", cwd=tmp_path, **outside)
    modules = {path.relative_to(REPOSITORY) for path in REPOSITORY.glob("lightning_det/**/*.py")}
    assert all((site / path).exists() for path in (*modules, "lightning_det/py.typed", "_lightning_det_entry.py"))

    script = (DIGITS / "train_cli.py", "fit", "--config", DIGITS / "config.yaml")
    assert_survives_a_kill(tmp_path, sys.executable, *script, **outside)
    shown = finish(start(site / "bin" / "lightning-det", "show", "killed/runs/cli/last.ckpt", cwd=tmp_path, **outside))
    assert "Seed" in shown
