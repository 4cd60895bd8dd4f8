"""Judges each planted change, and counts the right verdicts."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from benchmarks.golden import changes
from benchmarks.golden.programs import Program
from benchmarks.golden.trials import baseline_before, trial_after
from lightning_det.diagnose.golden.judge import judge
from lightning_det.diagnose.golden.report import outcome_of

_PRECISIONS = ("float32", "bf16")
_SEEDS_FOR_CHOOSING = range(1, 4)


class Result(NamedTuple):
    verdict: str
    module: str | None
    phase: str | None
    excess: float  # the largest distance at any place, over the twin's


def judged(program: Program) -> Result:
    baseline = baseline_before(program.model, program.precision, program.seed)
    trial = trial_after(program)
    judgement = judge(baseline, trial)
    first = outcome_of(baseline, trial, judgement)["first"] or {}
    excess = max((found.excess for found in judgement.differences), default=0.0)
    return Result(judgement.verdict, first.get("module"), first.get("phase"), excess)


def _planted(planted: changes.Changes) -> Iterator[tuple[str, str, str, str | None]]:
    for precision, model in product(_PRECISIONS, planted):
        for change, module in planted[model].items():
            yield model, precision, change, module


def for_choosing() -> None:
    """A factor belongs between the harmless changes' largest excess and the bugs' smallest."""
    for kind, planted in (("harmless", changes.HARMLESS_FOR_CHOOSING), ("bug", changes.BUGS_FOR_CHOOSING)):
        for model, precision, change, _ in _planted(planted):
            excesses = (judged(Program(model, precision, change, seed)).excess for seed in _SEEDS_FOR_CHOOSING)
            print(f"{kind:9}{precision:8}{model:12}{change:28}", *(f"{excess:8.2g}" for excess in excesses), flush=True)


def measure() -> None:
    counts = Counter[str]()
    for kind, planted in (("harmless", changes.HARMLESS), ("bug", changes.BUGS)):
        for model, precision, change, module in _planted(planted):
            result = judged(Program(model, precision, change))
            counts[f"{precision} {kind}: {result.verdict}"] += 1
            if module and result.verdict != "same":
                is_right = (result.module, result.phase) == (module, "forward")
                counts[f"{precision} first module: {'right' if is_right else 'wrong'}"] += 1
            found = f"{result.verdict:10}{result.excess:8.2g}  {result.phase or ''} {result.module or ''}"
            print(f"{kind:9}{precision:8}{model:12}{change:34}{found}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:3} {name}")
