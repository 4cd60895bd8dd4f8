"""A judgement as the outcome that `--json` prints."""

import os
from dataclasses import replace
from typing import Any

from lightning_det.diagnose.golden.baseline import Baseline
from lightning_det.diagnose.golden.judge import Difference, Judgement
from lightning_det.diagnose.golden.trial import NAMED_PHASES, Trial, module_and_call
from lightning_det.diagnose.outcome import Outcome
from lightning_det.ledger.environment import changes


def outcome_of(baseline: Baseline, trial: Trial, judgement: Judgement) -> Outcome:
    differences = judgement.differences
    first = _first(judgement) if differences else None
    layers = [found for found in differences if first and (found.step, found.phase) == (first.step, first.phase)]
    return {
        "verdict": judgement.verdict,
        "updated": False,
        "steps": len(trial.steps),
        "steps_asked": baseline.steps_asked,
        "recorded_steps": len(baseline.steps),
        "first": first and _described(first, trial),
        "first_bits": _described(differences[0], trial) if differences else None,
        "limit": judgement.factor,
        "layers": [_described(found, trial) for found in layers if found.name is not None and found.twin],
        "unmatched": list(dict.fromkeys(module_and_call(name)[0] for name in judgement.unmatched)),
        "environment": changes(baseline.environment, trial.environment),
    }


def _first(judgement: Judgement) -> Difference:
    """The first difference beyond rounding, or else the first of all.

    A place without a gauge in that step stands before the next that has one, and is given its size.
    """
    differences = judgement.differences
    gauged = next((found for found in differences if found.twin and found.step == differences[0].step), differences[0])
    found = judgement.beyond_rounding or gauged
    if found is gauged and found.twin:
        first = differences[0]
        return replace(found, phase=first.phase, name=first.name)
    return found


def _described(found: Difference, trial: Trial) -> dict[str, Any]:
    """`name` is that of a parameter, a buffer or a setting. A module's second call in a batch has `call` 2."""
    place = found.name if found.phase in NAMED_PHASES else None
    is_output = found.phase == "forward"
    if place is not None and not is_output:
        place = place.rpartition(".")[0]
    sources = trial.sources[found.step] if found.step < len(trial.sources) else {}
    kind, line = sources.get(place, (None, None)) if place is not None else (None, None)
    module, call = module_and_call(place or "")
    return {
        "module": None if place is None else module,
        "class": kind,
        "call": call,
        "name": None if is_output else found.name,
        "place": line and line.removeprefix(os.path.join(os.getcwd(), "")),
        "phase": found.phase,
        "step": trial.steps[found.step].number if found.step < len(trial.steps) else found.step,
        "relative": found.relative,
        "twin": found.twin,
    }
