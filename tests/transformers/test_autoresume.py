"""`attach(trainer, autoresume=...)`, and a script that does not know the package under `lightning-det run`."""

import os
import signal
import sys
from functools import partial

import pytest
import transformers

import lightning_det
from lightning_det.autoresume.errors import FolderError
from tests.autoresume.commands import to_its_end
from tests.support.processes import Job
from tests.transformers.jobs import Plan, Signals, build, digest_of
from tests.transformers.programs import masked
from tests.transformers.test_resuming import TrainsAScale

pytestmark = pytest.mark.libraries
BEST = {"load_best_model_at_end": True, "save_steps": 6, "save_total_limit": 1, "learning_rate": 0.3}


class StopsAt(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 14


def _start(root, arguments, every, signal_at, stops_early, calls):
    if "WORLD_SIZE" in os.environ:
        os.environ.update(RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    trainer = build(Plan(masked, root / "output", arguments))
    if signal_at:
        trainer.add_callback(Signals(*signal_at))
    if stops_early:
        trainer.add_callback(StopsAt())
    steps = []
    trainer.model.register_forward_hook(lambda model, *_: steps.append(model.training) if model.training else None)
    det = lightning_det.attach(trainer, **{"autoresume": root / "job", "autoresume_every": every} if every else {})
    try:
        outputs = [trainer.train() for _ in range(calls)]
    except FolderError as error:
        return str(error)
    best = trainer.state.best_model_checkpoint
    seen = {
        "weights": digest_of(trainer.model),
        "outputs": [(output.global_step, output.training_loss) for output in outputs],
        "best": best and os.path.relpath(best, root),
        "files": sorted(path.name for path in root.glob("output/checkpoint-*")),
        "evaluation": trainer.evaluate()["eval_loss"],
    }
    return seen, len(steps), det.report.status


def start(root, arguments=None, every=4, signal_at=None, stops_early=False, calls=1, ranks=1):
    return Job(ranks, _start, root, arguments or {}, every, signal_at, stops_early, calls).results()[0]


@pytest.mark.parametrize(
    "arguments",
    [{}, BEST, {"save_strategy": "no"}, {"save_only_model": True}],
    ids=["plain", "best model", "no checkpoints", "only the model"],
)
def test_a_killed_job_goes_on_and_a_finished_one_shows_the_same(tmp_path, arguments):
    whole, _, _ = start(tmp_path / "whole", arguments, every=None)
    assert start(tmp_path, arguments, signal_at=(signal.SIGKILL, 15)) is None
    assert start(tmp_path, arguments) == (whole, 12, "verified")
    assert start(tmp_path, arguments) == (whole, 0, "restored")


@pytest.mark.parametrize("arguments", [{"save_strategy": "no"}, {"enable_jit_checkpoint": True}], ids=["none", "jit"])
def test_sigterm_saves_the_step(tmp_path, arguments):
    whole, _, _ = start(tmp_path / "whole", arguments, every=None)
    start(tmp_path, arguments, "1h", (signal.SIGTERM, 12))
    seen, steps, _ = start(tmp_path, arguments, "1h")
    assert (seen["weights"], seen["outputs"], steps) == (whole["weights"], whole["outputs"], 11)


def test_a_training_that_a_callback_has_ended_stays_ended(tmp_path):
    seen, steps, _ = start(tmp_path, stops_early=True)
    assert steps == 14
    assert start(tmp_path, stops_early=True)[:2] == (seen, 0)


def test_several_calls_of_train(tmp_path):
    whole, _, _ = start(tmp_path / "whole", every=None, calls=2)
    assert start(tmp_path, calls=1)[1] == 24
    assert start(tmp_path, calls=2)[:2] == (whole, 24)
    assert start(tmp_path, calls=2)[:2] == (whole, 0)


def test_three_ranks_that_save_by_time(tmp_path):
    whole, _, _ = start(tmp_path / "whole", every=None, ranks=3)
    assert start(tmp_path, every="0.01s", signal_at=(signal.SIGKILL, 22), ranks=3) is None
    seen, steps, _ = start(tmp_path, every="0.01s", ranks=3)
    assert seen == whole and steps < 24


def _start_with_a_scale(root, killed_at=None):
    trainer = build(Plan(partial(masked, kind=TrainsAScale), root, {"save_strategy": "no"}))
    if killed_at:
        trainer.add_callback(Signals(signal.SIGKILL, killed_at))
    det = lightning_det.attach(trainer, autoresume=root / "job", autoresume_every=4, require="verified")
    trainer.train()
    return trainer.scale.item(), det.report.status


def test_a_save_keeps_the_gradient_of_a_parameter_outside_the_model(tmp_path):
    [(scale, _)] = Job(1, _start_with_a_scale, tmp_path / "whole").results()
    assert Job(1, _start_with_a_scale, tmp_path, 15).results() == [None]
    assert Job(1, _start_with_a_scale, tmp_path).results() == [(scale, "verified")]
    assert Job(1, _start_with_a_scale, tmp_path).results() == [(scale, "restored")]


def test_other_arguments_are_refused(tmp_path):
    start(tmp_path)
    assert "it differs in learning_rate." in start(tmp_path, {"learning_rate": 0.5})


def test_saves_that_would_be_uploaded_are_refused(tmp_path):
    trainer = build(Plan(masked, tmp_path))
    trainer.args.push_to_hub = True
    lightning_det.attach(trainer, autoresume=tmp_path / "job")
    with pytest.raises(FolderError, match="would publish"):
        trainer.train()


SCRIPT = """
import os, signal
from transformers.trainer_utils import get_last_checkpoint
from tests.transformers.jobs import Plan, Signals, digest_of, build
from tests.transformers.programs import masked

trainer = build(Plan(masked, "output"))
checkpoint = get_last_checkpoint("output")
if not checkpoint and os.path.exists("stop"):
    trainer.add_callback(Signals(signal.SIGTERM, 12))
trainer.train(resume_from_checkpoint=checkpoint)
print("Weights", digest_of(trainer.model))
"""


def test_the_command_serves_a_script_that_resumes_by_itself(tmp_path):
    whole, _, _ = start(tmp_path / "whole", every=None)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "stop").touch()
    assert "Weights" not in to_its_end(tmp_path, sys.executable, "train.py", succeeds=False)
    assert [path.name for path in tmp_path.glob("job/fit-0/*.ckpt")] == ["000001-step-13.ckpt"]
    output = to_its_end(tmp_path, sys.executable, "train.py")
    assert f"Weights {whole['weights']}" in output and "resume restored" in output
