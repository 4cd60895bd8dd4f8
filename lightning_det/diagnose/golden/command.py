"""The runs of `lightning-det golden`, and its outcome."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_det.diagnose.golden import file
from lightning_det.diagnose.golden.baseline import Baseline, baseline_of
from lightning_det.diagnose.golden.judge import is_short, judge
from lightning_det.diagnose.golden.report import outcome_of
from lightning_det.diagnose.golden.text import spoken
from lightning_det.diagnose.golden.trial import Trial
from lightning_det.diagnose.job import DEFAULT_STEPS, Job
from lightning_det.diagnose.outcome import CannotTellError, Outcome
from lightning_det.diagnose.replay.starts import loops_checkpoints
from lightning_det.diagnose.runs.script import Script, script_for
from lightning_det.diagnose.screen import Screen

# Runs the script. It takes the purpose of the run, and the `Job.nudge`.
Runner = Callable[[str, float], Trial]
# The far twin's weights are moved by so many ulps that it flips a ReLU sooner than any rounding does.
_FAR_ULPS = 256


def golden(
    path: str, command: Sequence[str], steps: int | None, progress: Screen, *, update: bool, allowed: Sequence[str] = ()
) -> Outcome:
    baseline = None
    if update:
        file.check_target(Path(path))
        steps = steps or DEFAULT_STEPS
    else:
        baseline = file.read(Path(path))
        if steps not in (None, baseline.steps_asked):
            raise CannotTellError(f"{path} was recorded with --steps {baseline.steps_asked}. Leave the option out.")
        steps = baseline.steps_asked
    with script_for(command, progress, "golden FILE", allowed=allowed) as script:
        runner = _ScriptRunner(script, steps)
        if baseline:
            return {"file": path} | compare(baseline, runner)
        baseline, outcome = record(runner, steps)
    file.write(Path(path), baseline)
    return {"file": path} | outcome | {"updated": True}


def record(run: Runner, steps: int) -> tuple[Baseline, Outcome]:
    trial = run(f"the first {steps} steps", 0.0)
    if not trial.steps:
        raise CannotTellError("the script ran no training step. Give it data and steps to run.")
    _check_that_it_repeats(trial, run)
    near = run("with the weights moved by one ulp", trial.epsilon)
    far = near if is_short(trial.epsilon) else run(f"moved by {_FAR_ULPS} ulps", trial.epsilon * _FAR_ULPS)
    baseline = baseline_of(trial, near, far, steps)
    return baseline, outcome_of(baseline, trial, judge(baseline, trial))


def compare(baseline: Baseline, run: Runner) -> Outcome:
    trial = run(f"the first {baseline.steps_asked} steps", 0.0)
    judgement = judge(baseline, trial)
    if judgement.differences:
        _check_that_it_repeats(trial, run)
    return outcome_of(baseline, trial, judgement)


def _check_that_it_repeats(trial: Trial, run: Runner) -> None:
    again = run("the same again", 0.0)
    baseline = baseline_of(trial, trial, trial, len(trial.steps))
    if first := outcome_of(baseline, again, judge(baseline, again))["first_bits"]:
        raise CannotTellError(
            f"the script does not repeat: two runs of it differ in {spoken(first)}. "
            "Seed every generator that it draws from. `lightning-det check` looks for the cause."
        )


class _ScriptRunner:
    """Starts at step 0, so that a checkpoint which an earlier training has left behind changes no verdict."""

    def __init__(self, script: Script, steps: int) -> None:
        self._script = script
        self._job = Job("", steps, ignore_ckpt_path=True, sketch=True)

    def __call__(self, purpose: str, nudge: float) -> Trial:
        recording = self._script.run(purpose, replace(self._job, nudge=nudge))
        if recording.notes[0]["ckpt_path"] and not self._job.hidden:  # only a hand-written loop loads one even so
            self._job = replace(self._job, hidden=loops_checkpoints(recording.history(), [os.getcwd()]))
            recording = self._script.run("from the start, without the script's checkpoint", self._job)
        if recording.notes[0]["ckpt_path"]:
            raise CannotTellError("the script resumes from a checkpoint of its own. Make it start from step 0.")
        recording.free_room()
        return Trial.of_ranks(recording.notes)
