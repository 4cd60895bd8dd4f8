"""A script's own file operations, in a Python that has the shadow and in one that has not."""

import pytest

from tests.diagnose.scripts import files_in
from tests.support.processes import python

SHADOW = """
import sys, tarfile, tempfile  # as a .pth file may
from lightning_det.diagnose.inside.shadow import Shadow
Shadow(sys.argv[1], {"/": False, sys.argv[2]: True}).install()
"""
OPERATIONS = """
import bz2, glob, logging, os, pathlib, shutil, tarfile, tempfile, zipfile
with open("old/log.txt", "a") as log:
    log.write(" and more")
os.makedirs("new/inner")
pathlib.Path("new/inner/a.txt").write_text("a")
os.replace("new/inner/a.txt", "old/a.txt")
os.rename("old/moved.txt", "new/moved.txt")
shutil.copy("old/log.txt", "new")
os.symlink("../old/target.txt", "new/link")
for path in ("new/link", "../outside/link"):
    with open(file=path, mode="r+") as file:
        file.write("T")
os.chmod("old/kept.txt", 0o600), pathlib.Path("old/kept.txt").touch()
logging.FileHandler("new/logged.txt").close()
bz2.open("made.bz2", "w").close(), tarfile.open("made.tar", "w").close()
with zipfile.ZipFile("new/made.zip", "w"), tempfile.NamedTemporaryFile(dir="old"), tempfile.TemporaryDirectory(dir="."):
    pass
pathlib.Path("../outside/made.txt").write_text("passed")
read = ["old/log.txt", "old/a.txt", "new/moved.txt", "new/log.txt", "new/link", "old/target.txt", "../outside/made.txt"]
print([pathlib.Path(path).read_text() for path in read], sorted(glob.glob("new/*")), "a.txt" in os.listdir("old"))
os.remove("old/kept.txt"), shutil.rmtree("new"), shutil.rmtree("old")
print(os.path.exists("new"))
try:
    os.remove("absent")
except FileNotFoundError:
    print("absent")
"""


@pytest.fixture
def run(tmp_path):
    def run(name, prelude):
        (old := tmp_path / name / "own" / "old").mkdir(parents=True)
        for file in ("log", "moved", "kept", "target"):
            (old / f"{file}.txt").write_text(file)
        (outside := tmp_path / name / "outside").mkdir()
        (outside / "link").symlink_to(old / "target.txt")
        before = files_in(old.parent)
        printed = python("-c", prelude + OPERATIONS, tmp_path / "shadow", old.parent.resolve(), cwd=old.parent)
        assert (outside / "made.txt").exists()
        return printed, files_in(old.parent) == before

    return run


def test_the_script_sees_what_it_wrote_and_the_users_folder_does_not(run):
    printed, is_unchanged = run("plain", "")
    assert "log and more" in printed and not is_unchanged
    assert run("shadowed", SHADOW) == (printed, True)
