"""The commands on a hand-written loop, whose script never imports Lightning."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lightning_det.cli import main
from tests.diagnose.scripts import MARK, Checked, files_in, run_replay
from tests.loop.frameworks import WithAccelerate
from tests.loop.script import Script
from tests.support.processes import REPOSITORY, python

slow = pytest.mark.slow
SCRIPT = """\
import os, random, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from lightning_det import DeterministicLoop

class Rows:
    def __init__(self):
        self.private = np.random.default_rng({data_seed})
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.tensor([index, self.private.random()])

{seed}
model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Rows(), 4, shuffle=True)
with DeterministicLoop(model, optimizer) as loop:
    parts = dict(model=model, optimizer=optimizer, loop=loop)
    if os.path.exists("last.pt"):
        for name, state in torch.load("last.pt").items():
            parts[name].load_state_dict(state)
    for epoch in loop.epochs(3):
        for batch in loop.batches(loader):
            assert "pytest" in sys.modules or not {{"lightning", "pytorch_lightning"}} & sys.modules.keys()
            loss = model(batch).square().mean()
            {step}
            loop.record(loss=loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with open("noted", "a") as file:
                print([loss.item(), batch[:, 0].int().tolist()], file=file)
        torch.save({{name: part.state_dict() for name, part in parts.items()}}, "last.pt")
"""


def write(**planted):
    Path("train.py").write_text(SCRIPT.format(**{"seed": "torch.manual_seed(3)", "data_seed": 0, "step": ""} | planted))


def record(**planted):
    write(**planted)
    runpy.run_path("train.py")


def check(capsys):
    capsys.readouterr()
    status = main(["check", "--json", "--steps", "6", "--", sys.executable, "train.py"])
    printed = capsys.readouterr()
    return Checked(status, json.loads(printed.out), printed.err, Path("train.py").resolve())


def test_check_answers_that_a_loop_repeats_and_changes_no_file(project, capsys):
    write()
    checked = check(capsys)
    assert checked.verdicts == (0, "same", "unknown"), checked
    assert (checked.outcome["runs"], checked.outcome["repeats"]["steps"]) == (2, 6)
    assert not files_in(project)


@slow
def test_check_starts_anew_where_the_script_would_load_a_finished_run(project, capsys):
    record()
    before = files_in(project)
    checked = check(capsys)
    assert checked.verdicts == (0, "same", "unknown"), checked
    assert checked.outcome["repeats"]["first_step"] == 0 and files_in(project) == before


@slow
@pytest.mark.parametrize(
    ("planted", "cause"),
    [
        ({"step": f"loss = loss * (1 + time.time() % 1 * (loop.step > 2))  {MARK}"}, "outside_value"),
        ({"step": f"loss = loss * random.random()  {MARK}"}, "generator"),
        ({"seed": ""}, "seed"),
        ({"data_seed": None}, "generator"),
    ],
)
def test_check_names_the_cause(project, capsys, planted, cause):
    write(**planted)
    checked = check(capsys)
    assert checked.verdicts == (1, "different", "unknown"), checked
    assert checked.outcome["repeats"]["cause"]["type"] == cause, checked
    if "step" in planted:
        checked.assert_names_the_marked_line(checked.outcome["repeats"]["cause"]["place"])


@slow
def test_replay_starts_from_step_0_although_the_script_would_load_a_later_checkpoint(project, capsys):
    record()
    before = files_in(project)
    loss, samples = json.loads(Path("noted").read_text().splitlines()[6])
    replayed = run_replay(capsys, 6, run="last.pt")
    outcome = replayed.outcome
    assert (replayed.status, outcome["checkpoint"], outcome["verified_steps"]) == (0, None, 7), replayed
    assert (outcome["loss"], outcome["samples"]) == (loss, [samples])
    assert outcome["gradient_norm"] > 0 and files_in(project) == before


@slow
def test_replay_finds_changed_code_and_the_line_of_a_nan(project, capsys):
    record(step=f"loss = loss * torch.tensor(4.5 - loop.step).sqrt()  {MARK}")
    replayed = run_replay(capsys, 5, run="lightning_det")
    assert replayed.status == 0, replayed
    replayed.assert_names_the_marked_line(replayed.outcome["non_finite"]["place"])
    write()
    replayed = run_replay(capsys, 5, run="lightning_det")
    assert (replayed.status, replayed.outcome["difference"]["step"]) == (1, 0), replayed


@slow
def test_the_nanogpt_example_is_checked_and_replayed(project, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in the recorded run
    shutil.copytree(REPOSITORY / "examples" / "nanogpt", project, dirs_exist_ok=True)
    python("train.py", cwd=project)
    checked = check(capsys)
    assert checked.verdicts == (0, "same", "unknown"), checked
    for options, first in [((), 0), (("--checkpoint", "runs/nanogpt/last.ckpt"), 80)]:
        replayed = run_replay(capsys, 81, *options, run="lightning_det")
        assert (replayed.status, replayed.outcome["first_step"], replayed.outcome["samples"]) == (0, first, None), (
            replayed
        )


def run(capsys, *arguments):
    capsys.readouterr()
    return main([*map(str, arguments), "--json"]), json.loads(capsys.readouterr().out)


def test_show_reads_a_loops_checkpoint_and_finds_an_altered_weight(tmp_path, capsys):
    Script(tmp_path).run()
    status, outcome = run(capsys, "show", tmp_path / "step 5")
    assert (status, outcome["seed"], outcome["verifiable"]["steps"]) == (0, 1, 6), outcome
    assert [outcome["position"][key] for key in ("step", "epoch", "batches_in_epoch")] == [6, 1, 2]
    assert "torch" in outcome["generators"] and main(["show", str(tmp_path / "epoch 0")]) == 0

    checkpoint = torch.load(tmp_path / "step 5")
    average = {name: tensor * 2 for name, tensor in checkpoint["model"].items()}
    checkpoint["model"] = {f"module.{name}": tensor for name, tensor in checkpoint["model"].items()}
    torch.save({"average": average, "parts": checkpoint}, tmp_path / "nested")
    assert run(capsys, "show", tmp_path / "nested")[0] == 0
    checkpoint["model"]["module.3.bias"] += 1
    torch.save(checkpoint, tmp_path / "altered")
    status, outcome = run(capsys, "show", tmp_path / "altered")
    assert (status, outcome["weights"]["names"]) == (1, ["3.bias"])


def test_show_reads_the_state_in_a_folder_of_accelerate_and_claims_nothing_of_its_weights(tmp_path, capsys):
    WithAccelerate(tmp_path).run()
    status, outcome = run(capsys, "show", tmp_path / "step 4")
    assert (status, outcome["position"]["step"], outcome["weights"]["verdict"]) == (2, 5, "unknown")


def test_diff_compares_the_runs_of_two_checkpoints(tmp_path, capsys):
    for name, seed in {"first": 1, "second": 1, "other": 2}.items():
        (tmp_path / name).mkdir()
        type("Seeded", (Script,), {"seed": seed, "saves": ["step 5"]})(tmp_path / name).run()
    status, outcome = run(capsys, "diff", tmp_path / "first/step 5", tmp_path / "second/step 5")
    assert (status, outcome["steps"]) == (0, 12)
    status, outcome = run(capsys, "diff", tmp_path / "first/step 5", tmp_path / "other/step 5")
    assert (status, outcome["difference"]["step"]) == (1, 0)
