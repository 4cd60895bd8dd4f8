"""Compares one rank's steps with the recorded ones, until the record ends."""

from dataclasses import dataclass

from lightning_det.ledger.finding import Finding
from lightning_det.ledger.reader import Reference, UnreadableError
from lightning_det.ledger.record import END, STEP, Record, differences


@dataclass
class Progress:
    """How far one rank's comparison has come."""

    matched: int = 0
    steps: tuple[int, int] | None = None
    recorded: bool = False
    ended: bool = True
    unverifiable: str | None = None
    other_length: str | None = None
    data_compared: str | None = None
    excuse: str | None = None  # why this run is known to differ


class Replay:
    def __init__(self, rank: int, reference: Reference | None = None, unverifiable: str | None = None) -> None:
        self.progress = Progress(recorded=bool(reference), ended=not reference, unverifiable=unverifiable)
        self.every_n_steps: int = reference.header["every_n_steps"] if reference else 1
        self._rank = rank
        self._records = reference.records if reference else iter(())
        self._next: Record | None = None
        self._harmless_fields: set[str] = set()
        self._matched_batches: list[int] = []
        self._advance()

    def _advance(self) -> None:
        try:
            self._next = next(self._records, None)
        except UnreadableError as error:
            self._next, self.progress.unverifiable = None, str(error)
        self.progress.ended = self._next is None

    def stop(self, before_batch: int) -> None:
        """Ends the comparison, and takes back the matches that came after another rank's difference."""
        self._next, self.progress.ended = None, True
        self.progress.matched -= sum(batch >= before_batch for batch in self._matched_batches)
        self._matched_batches = []

    def forget_batches(self) -> None:
        self._matched_batches = []

    def compare(self, record: Record) -> Finding | None:
        while self._next and self._next.when.order < record.when.order:
            if self._next.when.moment == END:
                self.progress.other_length = "the recorded run ended there, and this one goes on"
            self._advance()
        if record.when.moment == END and self._next and self._next.when.batch > record.when.batch:
            self.progress.other_length = "this run ended before the recorded one did"
        if not self._next or self._next.when.order != record.when.order:
            return None
        differing = differences(self._next, record)
        self._advance()
        if not differing:
            self._count(record)
            return None
        finding = self._finding(record, differing)
        if not finding.changes_training:
            self._harmless_fields.update(differing.get("batch", ()))
            return finding
        self.stop(record.when.batch)
        # A field that has differed before without effect is not the cause now.
        if "batch" in differing and self._harmless_fields.issuperset(differing["batch"] or [""]):
            del differing["batch"]
        return self._finding(record, differing)

    def _finding(self, record: Record, differing: dict[str, tuple[str, ...]]) -> Finding:
        return Finding("replay", record.when, (self._rank,), differing, tuple(record.groups), self.progress.steps)

    def _count(self, record: Record) -> None:
        if record.when.moment == STEP:
            progress, step = self.progress, record.when.step
            progress.matched += 1
            progress.steps = (progress.steps[0] if progress.steps else step), step
            self._matched_batches.append(record.when.batch)
