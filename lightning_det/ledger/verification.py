"""Follows a running rank along the recorded run: counts the steps that match, and turns differences into findings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning_det.ledger.comparison import Comparer, Differing, Pair
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.reader import Reference, UnreadableError
from lightning_det.ledger.record import END, EPOCH_END, STEP, VALIDATION, Record, When

_EVENTS = {STEP: "training step", VALIDATION: "validation", EPOCH_END: "end of an epoch"}


@dataclass
class Progress:
    """How far one rank's comparison has come. The ranks exchange these to reach one verdict."""

    matched: int = 0  # the number of steps
    steps: tuple[int, int] | None = None  # the first and the last step that matched
    recorded: bool = False  # whether there were recorded steps to compare with
    ended: bool = True
    unverifiable: str | None = None  # why the steps prove nothing
    other_length: str | None = None  # which run ended first, in words
    data_compared: str | None = None  # which batches matched the checkpoint's digests, in words
    excuse: str | None = None  # why this run is known to differ
    caches: tuple[str, ...] = ()  # the buffers that differed, and were ignored as caches
    lost: tuple[str, ...] = ()  # the values that training had changed, and that this run lacks
    may_regain: bool = False  # whether the next step may bring lost values back
    environment_changes: list[str] = field(default_factory=list)  # the changes that showed only after the restore


def data_ended_early(expected: When, rank: int, matched_steps: tuple[int, int] | None = None) -> Finding:
    detail = "This run's data has ended, and the recorded run's went on to here."
    return Finding("replay", expected, (rank,), {"position": ()}, (), matched_steps, detail=detail)


class Verification:
    """Ends with the recorded run, or at the first difference that changes the training."""

    def __init__(
        self,
        rank: int,
        reference: Reference | None = None,
        unverifiable: str | None = None,
        ignore: tuple[str, ...] = (),
    ) -> None:
        self.progress = Progress(recorded=bool(reference), unverifiable=unverifiable)
        reference = reference or Reference({}, iter(()), 0)
        self._header = reference.header
        self.every_n_steps = self._header.get("every_n_steps", 1)
        self._rank = rank
        self._ignored = Ignored((*ignore, *self._header.get("ignore", ())))
        self._harmless_fields: set[str] = set()
        self._matched_batches: list[int] = []
        self._compares_metrics = True
        self._was_stopped = False
        self._comparer = Comparer(self._while_readable(reference.records), reference.first_batch)
        self.progress.ended = self._comparer.upcoming is None

    @property
    def recorded_environment(self) -> dict[str, Any]:
        """The environment in which the upcoming record was written."""
        return self._header.get("environment", {})

    def _while_readable(self, records: Iterator[Record]) -> Iterator[Record]:
        try:
            yield from records
        except UnreadableError as error:
            self.progress.unverifiable = str(error)

    def stop(self, before_batch: int) -> None:
        """Ends the comparison, and takes back the matches that came after another rank's difference."""
        self._comparer.stop()
        self._was_stopped = True
        self.progress.ended = True
        self.progress.matched -= sum(batch >= before_batch for batch in self._matched_batches)
        self._matched_batches = []

    def confirm_matches(self) -> None:
        """The ranks have agreed on the matches so far, so `stop` will not take them back."""
        self._matched_batches = []

    def ignore_metrics(self, change: str) -> None:
        """`change` says why this run's validations cannot be compared. It excuses no earlier difference."""
        if self._compares_metrics and self.progress.recorded and not self._was_stopped:
            self._compares_metrics = False
            self.progress.environment_changes.append(change)

    def matches_of(self, record: Record, kind: str) -> dict[str, bool]:
        """Whether each name of that kind is as recorded, where both records have it. Call it before `compare`."""
        expected = self._comparer.upcoming
        if not (expected and expected.when.order == record.when.order and kind in expected.groups):
            return {}
        recorded = dict(expected.groups[kind].tag_of_each())
        return {name: tag == recorded[name] for name, tag in record.groups[kind].tag_of_each() if name in recorded}

    def compare(self, record: Record) -> list[Finding]:
        if self.progress.ended:
            return []
        findings = []
        for pair in self._comparer.pairs_up_to(record, self._is_ignored):
            self.progress.caches += tuple(name for name in pair.caches if name not in self.progress.caches)
            if not pair.differing:
                self._count_match(pair)
                continue
            finding = self._finding(pair)
            findings.append(finding)
            if finding.changes_training:
                self.stop(record.when.batch)
                self._drop_harmless_fields(finding.differing)
            else:
                self._harmless_fields.update(finding.differing.get("batch", ()))
        self.progress.ended = self._comparer.upcoming is None
        return findings

    def compare_end_of_data(self, last: When) -> Finding | None:
        """Finds a pass that is shorter than the recorded one. The run may end without another record to show it."""
        upcoming = self._comparer.upcoming
        if not upcoming or upcoming.when.moment == END:
            return None
        expected = upcoming.when
        ahead = expected.batch - last.batch
        is_of_same_pass = expected.epoch == last.epoch and expected.batch_idx - last.batch_idx == ahead
        if not (ahead > 0 and is_of_same_pass):
            return None
        self.stop(expected.batch)
        return data_ended_early(expected, self._rank, self.progress.steps)

    def _is_ignored(self, kind: str, name: str) -> bool:
        return self._ignored.covers(kind, name) or (kind == "metric" and not self._compares_metrics)

    def _count_match(self, pair: Pair) -> None:
        progress = self.progress
        when = pair.when
        if when.moment == STEP and pair.expected and pair.found:
            progress.matched += 1
            progress.steps = (progress.steps[0] if progress.steps else when.step), when.step
            self._matched_batches.append(when.batch)
        elif when.moment == END and not pair.found:
            progress.other_length = "the recorded run ended there, and this one goes on"
        elif when.moment == END and not pair.expected and self._comparer.upcoming:
            progress.other_length = "this run ended before the recorded one did"

    def _finding(self, pair: Pair) -> Finding:
        if pair.expected and pair.found:
            compared = tuple(pair.found.groups)
            detail = f"The recorded run was at {pair.expected.when.spoken}." if "position" in pair.differing else ""
        else:
            compared = ()
            run = "this run" if pair.found else "the recorded run"
            detail = f"Only {run} has the {_EVENTS[pair.when.moment]} here."
        return Finding("replay", pair.when, (self._rank,), pair.differing, compared, self.progress.steps, detail=detail)

    def _drop_harmless_fields(self, differing: Differing) -> None:
        """A batch field that has differed before without effect is not the cause of this difference."""
        fields = differing.get("batch")
        if fields and self._harmless_fields.issuperset(fields):
            del differing["batch"]
