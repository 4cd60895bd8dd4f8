"""`lightning-det check`: the three runs, and the two verdicts."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_det.diagnose.job import Job
from lightning_det.diagnose.outcome import CannotTellError, Outcome, overall
from lightning_det.diagnose.phrases import counted, some
from lightning_det.diagnose.runs import causes
from lightning_det.diagnose.runs.recording import Contrast, Recording, contrast
from lightning_det.diagnose.runs.script import Script
from lightning_det.diagnose.runs.search import Search
from lightning_det.diagnose.screen import Screen
from lightning_det.diagnose.stored.comparison import described

Answer = dict[str, Any]


def check(command: Sequence[str], steps: int, progress: Screen, *, kernels: bool = True) -> Outcome:
    if not command:
        raise CannotTellError("there is no command to run. Give one, as in lightning-det check -- python train.py")
    with tempfile.TemporaryDirectory(prefix="lightning-det-") as folder:
        script = Script(command, Path(os.path.realpath(folder)), progress)
        first, job = _first_run(script, Job("", steps, kernels))
        second = script.run("the same again", job)
        shutil.rmtree(second.job.files.checkpoint.parent, ignore_errors=True)
        repeated = contrast(first, second)
        repeats = _answer(repeated, lambda: Search(script, repeated, job).why_it_does_not_repeat())
        resumes = _resume(script, repeated, job, repeats["cause"])
    if not repeats["cause"] and resumes["cause"] and resumes["cause"]["type"] == "hash_seed":
        # A small set had one order in the first two runs by chance.
        repeats |= {key: resumes[key] for key in ("verdict", "difference", "cause")}
    return {
        "verdict": overall([repeats["verdict"], resumes["verdict"]]),
        "command": list(command),
        "ranks": len(first.notes),
        "runs": script.runs,
        "output": resumes.pop("output", None),
        "repeats": repeats,
        "resumes": resumes,
        "notes": _notes(first),
    }


def _first_run(script: Script, job: Job) -> tuple[Recording, Job]:
    """Also gives the job that repeats this run."""
    first = script.run(f"the first {job.steps} steps", job)
    if not first.batches and first.notes[0]["ckpt_path"]:
        job = replace(job, ignore_ckpt_path=True)
        first = script.run("from the start, as the script's checkpoint has no steps left", job)
    if not (batches := first.batches):
        raise CannotTellError("trainer.fit ran no training step. Give it data and steps to run.", first.output)
    if first.notes[0]["save_at"] not in batches[1:] and len(batches) > 1:
        job = replace(job, save_at=batches[len(batches) // 2], stop_at=first.notes[0]["stop_at"])
        first = script.run("with an earlier checkpoint, as the script is short", job)
    # A run that ended by itself is given room to go on, since that would be a difference.
    return first, replace(job, save_at=first.notes[0]["save_at"], stop_at=first.notes[0]["stop_at"])


def _answer(found: Contrast, explain: Callable[[], causes.Cause]) -> Answer:
    batches = found.comparison.batches
    answer: Answer = {
        **_without_runs("different" if found.finding else "same", None),
        "steps": len(batches),
        "first_step": batches[0].step if batches else None,
        "last_step": batches[-1].step if batches else None,
    }
    if not found.finding:
        return answer | {"harmless": {kind: list(names) for kind, names in found.comparison.harmless.items()}}
    try:
        cause = explain()
    except CannotTellError as error:  # the verdict stands
        cause = causes.search_failed(error)
    return answer | {"difference": described(found.finding), "cause": cause}


def _without_runs(verdict: str, reason: str | None) -> Answer:
    return {"verdict": verdict, "reason": reason, "steps": 0, "difference": None, "cause": None, "harmless": {}}


def _resume(script: Script, repeated: Contrast, job: Job, repeats_cause: causes.Cause | None) -> Answer:
    """The first run was killed some steps after its checkpoint, just as a pre-empted job is."""
    first = repeated.a
    if job.save_at not in first.batches[1:]:
        return _without_runs("unknown", "the script has no step after which another follows.")
    try:
        resumed = script.run("resumed midway", replace(job, resumes=first.job.folder))
        found = contrast(first, resumed)
    except CannotTellError as error:
        return _without_runs("unknown", f"the resume failed: {error}") | {"output": error.output}
    if broken := resumed.notes[0].get("not_restored"):
        where = broken | {
            "validation": False,
            "end": False,
            "ranks": [broken["rank"]],
            "kinds": {broken["kind"]: broken["names"]},
        }
        return _without_runs("different", None) | {"difference": where, "cause": causes.not_restored(broken)}
    answer = _answer(found, lambda: Search(script, found, job).why_it_does_not_resume(repeated, repeats_cause))
    if not found.finding and (flaw := first.notes[0]["inexact"]):
        return answer | {"verdict": "unknown", "reason": f"these steps matched, but the checkpoint is inexact: {flaw}."}
    return answer


def _notes(first: Recording) -> list[str]:
    own, notes = first.notes[0], []
    if own["is_added"]:
        notes.append("The script has no Deterministic() callback. These runs had one, so add it to get the same.")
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
    # The ledger of the script's own checkpoint is missed in the temporary folder, which is no fault.
    warnings = dict.fromkeys(text for rank in first.notes for text in rank["warnings"] if first.job.folder not in text)
    return notes + [f"Warning from the run: {' '.join(text.split())}" for text in warnings]
