"""`golden` as a command, on scripts in processes of their own."""

import json
import sys
from pathlib import Path

import pytest

from lightning_det.cli import main
from tests.diagnose import test_loops
from tests.diagnose.scripts import MARK, Checked, files_in, processes_in, source

slow = pytest.mark.slow
FILE = Path("tests/train.golden")


def golden(capsys, *options):
    capsys.readouterr()
    status = main(["golden", str(FILE), "--json", *options, "--", sys.executable, "train.py"])
    printed = capsys.readouterr()
    assert not processes_in(Path.cwd())
    return Checked(status, json.loads(printed.out), printed.err, Path("train.py").resolve())


def verdict(checked):
    return checked.status, checked.outcome["verdict"]


def write(**planted):
    Path("train.py").write_text(source(**planted))


@slow
def test_a_trainers_script_gets_each_verdict(project, capsys):
    accumulating = "accumulate_grad_batches=2"
    write(trainer=accumulating)
    assert verdict(golden(capsys, "--update", "--steps", "8")) == (0, "same")
    files = files_in(project)
    assert set(files) == {project / FILE.parent, project / FILE}
    assert verdict(golden(capsys)) == (0, "same")

    write(trainer=accumulating, forward=f"return 2 * torch.sigmoid(2 * x) - 1  {MARK}")
    rewritten = golden(capsys, "--allow-rounding")
    first = rewritten.outcome["first"]
    assert (*verdict(rewritten), first["module"], first["step"]) == (0, "rounding", "block", 0), rewritten
    file, line = first["place"].split(":")
    rewritten.assert_names_the_marked_line({"file": str(project / file), "line": int(line)})

    write(trainer=accumulating, rate="1 - step / (steps + 1)")
    changed = golden(capsys, "--allow-rounding")
    assert (*verdict(changed), changed.outcome["first"]["name"]) == (1, "different", "lr"), changed

    write(trainer=accumulating, step="assert batch_idx < 3, 'planted'")
    crashed = golden(capsys)
    assert verdict(crashed) == (125, "unknown") and "planted" in crashed.errors
    assert files_in(project) == files


@slow
def test_a_script_without_steps_is_not_recorded(project, capsys):
    write(trainer="max_epochs=0", rate="1")
    checked = golden(capsys, "--update")
    assert verdict(checked) == (125, "unknown") and "ran no training step" in checked.errors


@slow
def test_a_difference_on_the_second_rank_alone_is_found(project, capsys):
    ranks = "devices=2, strategy='ddp'"
    write(trainer=ranks)
    assert verdict(golden(capsys, "--update", "--steps", "3")) == (0, "same")
    write(trainer=ranks, forward="x = x * (1 + torch.distributed.get_rank() / 100)")
    checked = golden(capsys)
    assert (*verdict(checked), checked.outcome["first"]["module"]) == (1, "different", "block"), checked


@slow
def test_a_loop_gives_the_same_bytes_whatever_checkpoint_it_has_left(project, capsys):
    test_loops.write()
    assert verdict(golden(capsys, "--update")) == (0, "same")
    recorded = FILE.read_bytes()
    test_loops.record()
    assert Path("last.pt").exists()
    assert verdict(golden(capsys, "--update")) == (0, "same")
    assert FILE.read_bytes() == recorded and str(project).encode() not in recorded


def test_a_script_that_does_not_repeat_is_not_recorded(project, capsys):
    test_loops.write(step="loss = loss * (1 + os.getpid() % 1000 / 1000)")
    checked = golden(capsys, "--update", "--steps", "2")
    assert verdict(checked) == (125, "unknown") and "two runs of it differ in the loss, step 0" in checked.errors
    assert not files_in(project)


def test_a_missing_file_is_unknown_and_is_not_written(project, capsys):
    checked = golden(capsys)
    assert (*verdict(checked), checked.outcome["first"]) == (125, "unknown", None) and "--update" in checked.errors
    assert not files_in(project)


def test_update_overwrites_no_other_kind_of_file(project, capsys):
    FILE.parent.mkdir()
    FILE.write_text("print('my only copy')")
    checked = golden(capsys, "--update")
    assert verdict(checked) == (125, "unknown") and "is no golden file" in checked.errors
    assert FILE.read_text() == "print('my only copy')"
