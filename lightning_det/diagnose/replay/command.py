"""`lightning-det replay`: the run that proves the step, and its verdict."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_det.diagnose.job import Job, Wanted
from lightning_det.diagnose.outcome import CannotTellError, Outcome
from lightning_det.diagnose.replay import report
from lightning_det.diagnose.replay.folders import places_of
from lightning_det.diagnose.replay.starts import is_on_branch, loops_checkpoints, unfit_because
from lightning_det.diagnose.replay.target import Target, find_target
from lightning_det.diagnose.runs.recording import Recording
from lightning_det.diagnose.runs.script import Script, script_for
from lightning_det.diagnose.screen import Screen
from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.paths import open_path, open_run


def replay(
    run: str,
    step: int,
    command: Sequence[str],
    progress: Screen,
    *,
    checkpoint: str | None = None,
    save: str | None = None,
    debugger: Screen | None = None,
    ledger_dirs: Sequence[str] = (),
    trust: bool = False,
    allowed: Sequence[str] = (),
) -> Outcome:
    """`debugger` is the screen for pdb's output, or None to run without pdb."""
    tree, given = open_run(run, ledger_dirs, device="meta")
    if not tree:
        raise CannotTellError(
            f"the ledger of {run} is missing, so no step can be compared. Give its folder with --ledger-dir."
        )
    target = find_target(tree, step)
    start = None if checkpoint is None else _given_start(checkpoint, target)
    if save is not None:
        _require_writable(save)
    places = places_of(tree, given)
    users = [*places, tree.folder.parent.location, *filter(None, [checkpoint])]
    # A loop's script loads by itself. It starts at step 0 if it finds no checkpoint, or else at the one that is left.
    kept = start and os.path.realpath(start.place.root)
    hidden = [path for path in loops_checkpoints(target.history, [*places, os.getcwd()]) if path != kept]
    usage = f"replay {run} --step {step}"
    with script_for(command, progress, usage, allowed=allowed, places=users, debugger=debugger) as script:
        wanted = Wanted(
            branch=target.history.tip.folder.location,
            step=target.step,
            batch=target.batch,
            first_shown=target.first_shown,
            checkpoint=start.place.location if start else None,
            places=places,
            trust=trust,
            save=save is not None,
            debug=debugger is not None,
            trace=debugger is None,
        )
        job = Job("", hidden=hidden, replay=wanted)
        proof, traced = _prove(script, job)
        outcome = report.beginning(run, step, target, proof)
        if not proof.notes[0]["is_proven"]:
            return outcome | _unproven(target, proof, start)
        _require_whole_ledger(target, proof)
        if not proof.notes[0]["batches"]:
            raise CannotTellError(
                f"no batch begins at step {step}, as several optimizers step in each. Give the step before it."
            )
        if save is not None:
            _deliver(proof, save)
        if not traced and _is_non_finite(proof):
            traced = _trace(script, job, outcome["notes"])
        return outcome | report.of_the_step(target, proof, traced, _is_non_finite(proof)) | {"saved": save}


def _given_start(path: str, target: Target) -> Checkpoint:
    way_out = "Give another one, or leave out --checkpoint to have the nearest one found."
    if not isinstance(found := open_path(path, device="meta"), Checkpoint):
        raise CannotTellError(f"{path} is a ledger and no checkpoint. {way_out}")
    if reason := unfit_because(found, target.history, target.step, target.batch):
        raise CannotTellError(f"the checkpoint {path} {reason}. {way_out}")
    return found


def _require_writable(path: str) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    if not path or os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise CannotTellError(f"cannot save to {path or repr(path)}. Give a file in a folder that you can write to.")


def _deliver(proof: Recording, path: str) -> None:
    try:
        shutil.move(proof.job.files.saved, path)
    except OSError as error:
        raise CannotTellError(f"the step matched, but cannot be saved to {path}: {error.strerror}.") from error


def _changed(job: Job, **changes: Any) -> Job:
    assert job.replay
    return replace(job, replay=replace(job.replay, **changes))


def _prove(script: Script, job: Job) -> tuple[Recording, Recording | None]:
    """Returns the run that gives the verdict, and the traced run. These differ if tracing may have changed the bits."""
    assert job.replay
    purpose = f"up to step {job.replay.step}"
    traced = None
    try:
        first = script.run(purpose, job)
    except CannotTellError:
        if not script.latest.tracing.exists():
            raise
    else:
        traced = first if first.notes[0]["was_traced"] else None
        if not traced or not report.first_difference(first):
            return first, traced
    return script.run(f"{purpose}, with no operator traced", _changed(job, trace=False)), traced


def _trace(script: Script, job: Job, notes: list[str]) -> Recording | None:
    job = _changed(job, trace=True, must_trace=True, save=False, debug=False)
    try:
        return script.run("with the step's operators traced", job)
    except CannotTellError as error:  # the verdict stands
        notes.append(f"The search for the operator ended early: {error.in_brief}")
    except KeyboardInterrupt:
        notes.append("The search for the operator was interrupted.")
    return None


def _is_non_finite(proof: Recording) -> bool:
    steps = [rank["steps"][-1] for rank in proof.notes if rank["steps"]]
    return not all(math.isfinite(value) for step in steps for value in (*step["losses"], *step["norms"].values()))


def _require_whole_ledger(target: Target, proof: Recording) -> None:
    if proof.notes[0].get("first_batch", math.inf) < target.intact_from:
        raise CannotTellError(
            f"not all steps on the way can be compared: {target.problems[0]}. Restore that file, or give a later "
            "checkpoint."
        )


def _unproven(target: Target, proof: Recording, start: Checkpoint | None) -> dict[str, Any]:
    _require_whole_ledger(target, proof)
    own = proof.notes[0]
    if difference := report.first_difference(proof):
        if start and not is_on_branch(start, target.history):
            raise CannotTellError(
                f"the checkpoint {start.place} belongs to another branch of the run, which differs at step "
                f"{difference['step']}. Leave out --checkpoint to have the nearest one on this branch found."
            )
        return report.of_the_difference(target, proof, difference)
    if own["ending"] == "script":
        raise CannotTellError(
            f"the script's first fit ended at step {own['last_step']}, before step {target.step} could be compared. "
            "Give it the arguments of the run, such as its max_steps or max_epochs."
        )
    raise CannotTellError(
        f"step {target.step} was never finished: the ledger ends within it. Give an earlier step, or wait for the job."
    )
