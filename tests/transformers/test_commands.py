"""`check`, `replay`, `show` and `diff` on a Hugging Face script and its folders."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from lightning_det.cli import main
from tests.diagnose.conftest import project  # noqa: F401
from tests.diagnose.scripts import MARK, Checked, files_in, run_replay
from tests.support.processes import python
from tests.transformers.jobs import run
from tests.transformers.programs import masked
from tests.transformers.test_checkpoints import other_data
from tests.transformers.test_resuming import with_lora

pytestmark = pytest.mark.libraries

SCRIPT = """\
import time
import torch, transformers
from tests.transformers.programs import masked

counted = 0

class Mine(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        global counted
        if not model.training:
            return super().compute_loss(model, inputs, **options)
        counted += 1
        loss = super().compute_loss(model, inputs, **options)
        {step}
        return loss

transformers.set_seed(0)
arguments = dict(output_dir="out", max_steps=12, per_device_train_batch_size=2, gradient_accumulation_steps=2)
arguments |= dict(save_steps=4, save_total_limit=2, logging_steps=1, eval_strategy="steps", eval_steps=2, use_cpu=True)
trainer = masked(arguments | dict(report_to=["tensorboard"]), Mine)
{attach}
trainer.train()
trainer.save_model()
"""
ATTACH = "import lightning_det; lightning_det.attach(trainer)"


def write(step="", attach=""):
    Path("train.py").write_text(SCRIPT.format(step=step, attach=attach))


def command(capsys, *arguments):
    capsys.readouterr()
    status = main([arguments[0], "--json", *map(str, arguments[1:])])
    printed = capsys.readouterr()
    return Checked(status, json.loads(printed.out), printed.err, Path("train.py").resolve())


def check(capsys):
    return command(capsys, "check", "--steps", "6", "--", sys.executable, "train.py")


def test_check_passes_a_script_that_does_not_know_the_package(project, capsys):  # noqa: F811
    write()
    checked = check(capsys)
    assert checked.verdicts == (0, "same", "same"), checked
    assert "attach(trainer)" in checked.outcome["notes"][0]
    assert "Warning" not in "".join(checked.outcome["notes"]) and not files_in(project)


def test_golden_names_a_changed_layer(project, capsys):  # noqa: F811
    script = ["--", sys.executable, "train.py"]
    write()
    assert command(capsys, "golden", "train.golden", "--update", "--steps", "3", *script).status == 0
    write(attach="trainer.model.bert.embeddings.LayerNorm.eps = 1e-5")
    changed = command(capsys, "golden", "train.golden", "--allow-rounding", *script)
    assert (changed.status, changed.outcome["first"]["module"]) == (1, "bert.embeddings.LayerNorm"), changed


def test_check_names_a_global_that_a_resume_loses(project, capsys):  # noqa: F811
    write("loss = loss * counted", ATTACH)
    checked = check(capsys)
    assert checked.verdicts == (1, "same", "different"), checked
    assert "train.counted" in json.dumps(checked.outcome["resumes"]["cause"]), checked


def test_replay_brings_back_a_step_from_the_nearest_folder(project, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in the recorded run
    write(f"loss = loss * torch.tensor(9.5 - self.state.global_step).sqrt()  {MARK}", ATTACH)
    python("train.py", cwd=project)
    before = files_in(project)
    logged = json.loads(Path("out/checkpoint-12/trainer_state.json").read_text())["log_history"]
    replayed = run_replay(capsys, 9, run="out")
    outcome = replayed.outcome
    assert (replayed.status, outcome["verified_steps"]) == (0, 2) and outcome["checkpoint"].endswith("-8"), replayed
    assert outcome["loss"] == pytest.approx(next(log["loss"] for log in logged if log["step"] == 10))
    assert len(outcome["samples"][0]) == 4
    poisoned = run_replay(capsys, 10, run="out/checkpoint-8")
    poisoned.assert_names_the_marked_line(poisoned.outcome["non_finite"]["place"])
    assert files_in(project) == before


@pytest.mark.parametrize(("program", "file"), [(masked, "model"), (with_lora, "adapter_model")])
def test_show_checks_the_stored_weights(tmp_path, capsys, program, file):
    run(program, tmp_path)
    folder = tmp_path / "checkpoint-15"
    shown = command(capsys, "show", folder)
    assert (shown.status, shown.outcome["position"]["step"], shown.outcome["verifiable"]["steps"]) == (0, 15, 9), shown
    assert command(capsys, "show", tmp_path).outcome["runs"][0]["branches"][0]["steps"] == 24
    weights = load_file(folder / f"{file}.safetensors")
    name = min(weights)
    save_file(weights | {name: weights[name] + 1}, folder / f"{file}.safetensors")
    altered = command(capsys, "show", folder)
    assert (altered.status, len(altered.outcome["weights"]["names"])) == (1, 1), altered


def test_diff_finds_the_first_step_that_differs(tmp_path, capsys):
    for name, program in (("a", masked), ("b", masked), ("c", other_data)):
        run(program, tmp_path / name)
    assert command(capsys, "diff", tmp_path / "a/checkpoint-10", tmp_path / "b/checkpoint-10").status == 0
    differing = command(capsys, "diff", tmp_path / "a", tmp_path / "c")
    assert (differing.status, differing.outcome["difference"]["kind"]) == (1, "batch"), differing
