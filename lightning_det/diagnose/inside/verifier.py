"""Compares one rank's records with those of the run that is replayed."""

from itertools import dropwhile
from typing import Any

from lightning_det.core.run import Run
from lightning_det.diagnose.stored.comparison import described
from lightning_det.diagnose.stored.ledgers import History
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.reader import Reference
from lightning_det.ledger.record import STEP, Record
from lightning_det.ledger.verification import Verification


class Verifier:
    def __init__(self, run: Run, history: History) -> None:
        """Compares from the batch that `run` is about to begin."""
        rank = run.ranks.rank
        first_batch = run.position.batches
        records = dropwhile(lambda record: record.when.batch < first_batch, history.records(rank))
        reference = Reference({}, records, max(first_batch, history.line[0].first_batch))
        self._verification = Verification(rank, reference, None, tuple(history.ignore))
        self.harmless: dict[str, dict[str, None]] = {}
        self.difference: Finding | None = None

    @property
    def has_ended(self) -> bool:
        return self._verification.progress.ended

    def compare(self, record: Record, *, is_finite: bool) -> bool:
        """Tells whether the record is of a step that the ledger has too, and matches it."""
        before = self._verification.progress.matched
        findings = self._verification.compare(record)
        for finding in findings:
            # Any two batches can end in the same NaN, so such a step does not show that a field has no effect.
            fields = finding.differing.get("batch")
            is_open = fields is not None and not set(fields or [""]) <= self.harmless.get("batch", {}).keys()
            if finding.changes_training or (is_open and not is_finite):
                self.difference = self.difference or finding
                return False
            for kind, names in finding.differing.items():
                unnamed = [""] if kind == "batch" else []  # a batch that is one tensor has no field names
                self.harmless.setdefault(kind, {}).update(dict.fromkeys(names or unnamed))
        is_compared = self._verification.progress.matched > before or any(item.when == record.when for item in findings)
        return is_compared and record.when.moment == STEP

    def notes(self) -> dict[str, Any]:
        found = self.difference
        return {
            "difference": found and described(found) | {"batch": found.when.batch, "order": found.earliness},
            "harmless": {kind: list(filter(None, names)) for kind, names in self.harmless.items()},
        }
