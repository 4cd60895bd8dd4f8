"""`lightning-det check`: the three runs, and the two verdicts."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightning_det.diagnose.job import Job
from lightning_det.diagnose.outcome import CannotTellError, Outcome, overall
from lightning_det.diagnose.phrases import counted, some
from lightning_det.diagnose.replay.starts import loops_checkpoints
from lightning_det.diagnose.runs import causes
from lightning_det.diagnose.runs.recording import Contrast, Recording, contrast
from lightning_det.diagnose.runs.script import Script, script_for
from lightning_det.diagnose.runs.search import Search
from lightning_det.diagnose.screen import Screen
from lightning_det.diagnose.stored.comparison import described
from lightning_det.diagnose.wording import print_cause, print_verdict

Answer = dict[str, Any]


def check(
    command: Sequence[str],
    steps: int,
    progress: Screen,
    screen: Screen,
    *,
    kernels: bool = True,
    allowed: Sequence[str] = (),
) -> Outcome:
    """Prints each verdict and each cause on `screen` as soon as it is known."""
    with script_for(command, progress, "check", allowed=allowed) as script:
        first, job = _first_run(script, Job("", steps, kernels))
        second = script.run("the same again", job)
        second.free_room()
        answers = _Answers(screen, len(first.notes))
        repeated = contrast(first, second)
        try:
            answers.give("repeats", _answer(repeated))
            resumed, answer = _resume(script, first, job)
            answers.give("resumes", answer)
            _explain(answers, script, job, repeated, resumed)
        except KeyboardInterrupt:
            answers.break_off("it was interrupted.")
        except Exception as error:  # the verdicts stand
            progress.verbatim(traceback.format_exc())
            answers.break_off(f"a fault in lightning-det itself: {error!r}")
    asked = ["repeats"] if first.why_no_resume else ["repeats", "resumes"]
    return {
        "verdict": overall(answers.given[question]["verdict"] for question in asked),
        "command": list(command),
        "ranks": len(first.notes),
        "runs": script.runs,
        "output": answers.given["resumes"].pop("output", None),
        **answers.given,
        "notes": _notes(first),
    }


class _Answers:
    def __init__(self, screen: Screen, ranks: int) -> None:
        self._screen = screen
        self._ranks = ranks
        self.given: dict[str, Answer] = {}

    def give(self, question: str, answer: Answer) -> None:
        self.given[question] = answer
        print_verdict(self._screen, question, answer, self._ranks)

    def explain(self, question: str, search: Callable[[], causes.Cause]) -> causes.Cause:
        try:
            cause = search()
        except CannotTellError as error:  # the verdict stands
            cause = causes.search_failed(error.in_brief)
        self.given[question]["cause"] = cause
        print_cause(self._screen, question, cause)
        return cause

    def break_off(self, reason: str) -> None:
        for question in ("repeats", "resumes"):
            if question not in self.given:
                self.give(question, _without_runs("unknown", reason))
            elif self.given[question]["difference"] and not self.given[question]["cause"]:
                self.explain(question, lambda: causes.search_failed(reason))


def _explain(answers: _Answers, script: Script, job: Job, repeated: Contrast, resumed: Contrast | None) -> None:
    cause = None
    resumes = answers.given["resumes"]
    if repeated.finding:
        cause = answers.explain("repeats", lambda: Search(script, repeated, job).why_it_does_not_repeat(resumed))
    if broken := resumed and resumed.b.notes[0].get("not_restored"):
        answers.explain("resumes", lambda: causes.not_restored(broken))
    elif resumed and resumed.finding:
        found = answers.explain("resumes", lambda: Search(script, resumed, job).why_it_does_not_resume(repeated, cause))
        if not cause and found["type"] == "hash_seed":
            reason = "the first two runs had a small set in one order by chance, as the resume has shown."
            shared = {key: resumes[key] for key in ("verdict", "difference", "cause")}
            answers.give("repeats", answers.given["repeats"] | shared | {"reason": reason})


def _first_run(script: Script, job: Job) -> tuple[Recording, Job]:
    """Returns the first run, and the job that repeats it."""
    first = script.run(f"the first {job.steps} steps", job)
    if not first.batches and first.notes[0]["ckpt_path"]:
        hidden = loops_checkpoints(first.history(), [os.getcwd()]) if first.why_no_resume else []
        job = replace(job, ignore_ckpt_path=True, hidden=hidden)
        first = script.run("from the start, as the script's checkpoint has no steps left", job)
    if not (batches := first.batches):
        raise CannotTellError("the script ran no training step. Give it data and steps to run.", first.output)
    if first.notes[0]["save_at"] not in batches[1:] and len(batches) > 1 and not first.why_no_resume:
        job = replace(job, save_at=batches[len(batches) // 2], stop_at=first.notes[0]["stop_at"])
        first = script.run("with an earlier checkpoint, as the script is short", job)
    # `stop_at` may lie past the first run's end, so that a later run which goes on for longer shows as a difference.
    return first, replace(job, save_at=first.notes[0]["save_at"], stop_at=first.notes[0]["stop_at"])


def _answer(found: Contrast) -> Answer:
    batches = found.comparison.batches
    answer: Answer = {
        **_without_runs("different" if found.finding else "same", None),
        "steps": len(batches),
        "first_step": batches[0].step if batches else None,
        "last_step": batches[-1].step if batches else None,
    }
    if found.finding:
        return answer | {"difference": described(found.finding)}
    return answer | {"harmless": {kind: list(names) for kind, names in found.comparison.harmless.items()}}


def _without_runs(verdict: str, reason: str | None) -> Answer:
    return {"verdict": verdict, "reason": reason, "steps": 0, "difference": None, "cause": None, "harmless": {}}


def _resume(script: Script, first: Recording, job: Job) -> tuple[Contrast | None, Answer]:
    """The first run was killed some steps after its checkpoint, just as a pre-empted job is."""
    if first.why_no_resume:
        return None, _without_runs("unknown", first.why_no_resume)
    if job.save_at not in first.batches[1:]:
        return None, _without_runs("unknown", "the script has no step after which another follows.")
    try:
        resumed = script.run("resumed midway", replace(job, resumes=first.job.folder))
        resumed.free_room()
        found = contrast(first, resumed)
    except CannotTellError as error:
        return None, _without_runs("unknown", f"the resume failed: {error}") | {"output": error.output}
    if broken := resumed.notes[0].get("not_restored"):
        where = broken | {
            "validation": False,
            "end": False,
            "ranks": [broken["rank"]],
            "kinds": {broken["kind"]: broken["names"]},
        }
        return found, _without_runs("different", None) | {"difference": where}
    if not found.finding and (flaw := first.notes[0]["inexact"]):
        reason = f"these steps matched, but the checkpoint is inexact: {flaw}."
        return found, _answer(found) | {"verdict": "unknown", "reason": reason}
    return found, _answer(found)


def _notes(first: Recording) -> list[str]:
    own = first.notes[0]
    notes = []
    if own["added"]:
        notes.append(f"The script has no {own['added']}. These runs had one, so add it to get the same.")
    if own["ckpt_path"]:
        notes.append(f"The runs began at the script's own checkpoint, {own['ckpt_path']}.")
    if first.job.ignore_ckpt_path:
        notes.append("The script's own checkpoint has no steps left, so the runs began at step 0.")
    unseen = [
        name for name, seen in (("validation", own["validations"]), ("epoch's end", own["epoch_ends"])) if not seen
    ]
    if unseen and first.batches.stop == own["stop_at"]:
        notes.append(
            f"Not reached in {counted(first.job.steps, 'step')}: {some(unseen)}. A larger --steps checks more."
        )
    if first.batches.stop < own["stop_at"]:
        notes.append("The script's first fit came to its end. What follows it in the script was not run.")
    # A resume from the script's own checkpoint warns that the temporary folder lacks its ledger. That is expected.
    warnings = dict.fromkeys(text for rank in first.notes for text in rank["warnings"] if first.job.folder not in text)
    return notes + [f"Warning from the run: {' '.join(text.split())}" for text in warnings]
