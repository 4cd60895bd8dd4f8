"""What one run of the script left behind, and how two such runs differ."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_det.diagnose.job import Job
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.comparison import Comparison, compare
from lightning_det.diagnose.stored.ledgers import Folder, History, trees_at
from lightning_det.diagnose.trace.operations import Trace
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.record import KINDS

# The kind of difference in which one run has steps that the other lacks.
LENGTH = "length"


@dataclass
class Recording:
    job: Job
    hash_seed: str
    notes: list[dict[str, Any]]  # one for each rank
    output: str

    @property
    def batches(self) -> range:
        first = self.notes[0]
        return range(first["start"], first["end"]) if "start" in first else range(0)

    @property
    def why_no_resume(self) -> str | None:
        return self.notes[0]["why_no_resume"]

    def history(self) -> History:
        """The newest run in the folder, since the Tuner may have left others before it."""
        if not (trees := trees_at(Folder(str(self.job.files.ledger)))):
            raise CannotTellError(
                "the run could not write its ledger. Point TMPDIR at a folder with room.", self.output
            )
        return trees[-1].history()

    def free_room(self) -> None:
        """Deletes the checkpoint and the diverted files. Call it only if no other run resumes from this one."""
        for folder in (self.job.files.checkpoint.parent, self.job.files.shadow):
            shutil.rmtree(folder, ignore_errors=True)

    def traces(self) -> list[Trace]:
        return [Trace.read(self.job.files.trace(rank)) for rank in range(len(self.notes))]


@dataclass
class Contrast:
    """`finding` is the first difference that matters. Run `b` may have begun later, or been stopped earlier."""

    a: Recording
    b: Recording
    comparison: Comparison
    finding: Finding | None

    def differing(self, read: Callable[[dict[str, Any]], dict[str, int]]) -> list[str]:
        """The names whose digests differ on any rank, in the table that `read` picks from a rank's notes."""
        pairs = ((read(one), read(other)) for one, other in zip(self.a.notes, self.b.notes, strict=True))
        return list(dict.fromkeys(name for one, other in pairs for name in _changed(one, other)))


def contrast(a: Recording, b: Recording) -> Contrast:
    if len(a.notes) != len(b.notes):
        raise CannotTellError(f"one run had {len(a.notes)} ranks and another {len(b.notes)}. Fix `devices`.")
    one = a.history()
    other = b.history()
    comparison = compare(one, other)
    lacking = [rank["ledger_failure"] for run in (a, b) for rank in run.notes if rank["ledger_failure"]]
    if problems := [*one.problems, *other.problems, *lacking]:
        raise CannotTellError(f"a run's ledger is incomplete: {problems[0]}")
    if not comparison.batches and b.batches:
        raise CannotTellError("two runs had no training step in common.", b.output)
    findings = filter(None, [comparison.first_in_training, _monitored(a, comparison), _at_the_end(a, b, comparison)])
    return Contrast(a, b, comparison, min(findings, key=lambda finding: finding.when.order, default=None))


def _changed(one: dict[str, int], other: dict[str, int]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]


def _monitored(a: Recording, comparison: Comparison) -> Finding | None:
    """A logged time may differ, but not a metric that the run acts on."""
    found = (comparison.metrics[name] for name in a.notes[0]["monitored"] if name in comparison.metrics)
    return min(found, key=lambda finding: finding.when.order, default=None)


def _at_the_end(a: Recording, b: Recording, comparison: Comparison) -> Finding | None:
    """Finds what the ledgers cannot show: that one run ended sooner, or that the state differs after the last step."""
    last = comparison.batches[-1] if comparison.batches else min(comparison.unmatched[0])
    ending = Finding("replay", last, (0,), {LENGTH: ()})
    if b.batches.stop != min(a.batches.stop, b.job.stop_at or a.batches.stop):
        return ending
    for rank, (one, other) in enumerate(zip(a.notes, b.notes, strict=True) if a.batches.stop == b.batches.stop else ()):
        states = one["state_at_end"], other["state_at_end"]
        names = {kind: tuple(_changed(*(state.get(kind, {}) for state in states))) for kind in KINDS}
        if differing := {kind: found for kind, found in names.items() if found}:
            return replace(ending, ranks=(rank,), differing=differing)
    return None
