"""One rank's ledger in a running fit: it writes each step, compares it, and agrees with the other ranks."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_det.core.advice import Advice
from lightning_det.core.hazards import Hazards
from lightning_det.core.messages import Messages
from lightning_det.core.options import Options
from lightning_det.core.replicas import Replicas
from lightning_det.core.reporting import Reporting, earliest_of_each_sort
from lightning_det.data.confirmation import Confirmation
from lightning_det.ledger.coverage import Coverage
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.header import RunSettings, Verdict
from lightning_det.ledger.reader import Place, UnreadableError, find_branch, find_reference
from lightning_det.ledger.record import END, STEP, UNSAVED, When
from lightning_det.ledger.recorder import Sample
from lightning_det.ledger.store import Bookmark, Segment, Store, part_name
from lightning_det.ledger.verification import Progress, Verification, data_ended_early
from lightning_det.ledger.writer import Writer
from lightning_det.ranks.group import Ranks
from lightning_det.state.user.lost_values import LostValues

# A kill may lose this many steps or this much time, whichever is more. Only past both is a GPU waited for.
_STEPS_IN_FLIGHT = 7
_SECONDS_IN_FLIGHT = 0.9
# Short steps pile up for this long, within the bound above: several are encoded and written nearly as fast as one.
_SECONDS_OF_A_PILE = 0.2
# These steps never wait in a pile, since they are the proof of a resume after an early kill.
_PROMPT_STEPS_AFTER_SAVE = 100


class Ledger:
    def __init__(
        self,
        *,
        store: Store,
        ranks: Ranks,
        reporting: Reporting,
        replicas: Replicas,
        messages: Messages,
        options: Options,
        advice: Advice,
        hazards: Hazards,
        lost_values: LostValues,
    ) -> None:
        self._lost_values = lost_values
        self._hazards = hazards
        self._store = store
        self._reporting = reporting
        self._ranks = ranks
        self._replicas = replicas
        self._messages = messages
        self._options = options
        self._advice = advice
        self._found_sorts: set[bool] = set()  # a difference's sort is whether it changes the training
        self._marked: dict[bool, int] = {}  # the earliest batch that is marked as diverged, by sort
        self.segment = ranks.broadcast(Segment.first())
        self._writer: Writer | None = None
        self._unwritten_from: int | None = None
        self._verification = Verification(ranks.rank)
        self._in_flight: deque[tuple[When, Sample, float]] = deque()
        self._findings: list[Finding] = []
        self._pile_ends_at = 0.0
        self._prompt_steps = 0

    def open(self, batch: int, header: RunSettings, parent: Segment | None = None, *, later: bool = False) -> None:
        """With `later`, no file is made before `start_writing`."""
        if parent:
            self.segment = self._ranks.broadcast(parent.continued_from(batch))
            self._prompt_steps = _PROMPT_STEPS_AFTER_SAVE
        header = header | RunSettings(every_n_steps=self._options.every_n_steps, ignore=self._options.ignore)
        warn = partial(self._messages.warn, any_rank=True)
        self._writer = Writer(self._store, self.segment, self._ranks.rank, header, warn)
        self._unwritten_from = batch
        if not later:
            self.start_writing()

    def start_writing(self) -> None:
        if self._writer and self._unwritten_from is not None:
            self._writer.start_part(self._unwritten_from)
            self._unwritten_from = None

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    @property
    def write_failure(self) -> str | None:
        """Why this rank's records are incomplete."""
        return self._writer.failure if self._writer else None

    def start_comparing(
        self,
        place: Place | None,
        environment: dict[str, Any],
        unverifiable: str | None,
        checkpoint: Any,
        new_branch: str | None,
    ) -> None:
        """Compares from now on with the records after `place`, or with those of the new branch's first run."""
        reference = None
        if place and not unverifiable:
            store = self._store.holding(place.segment, checkpoint)
            try:
                if new_branch:  # this job may have been requeued before its first checkpoint
                    stores = dict.fromkeys([self._store, store])
                    found = (find_branch(each, place, new_branch, environment) for each in stores)
                    reference = next(filter(None, found), None)
                else:
                    reference = find_reference(store, place)
            except UnreadableError as error:
                unverifiable = f"{error}. The state was restored, but the steps after it cannot be compared"
        self._verification = Verification(self._ranks.rank, reference, unverifiable, tuple(self._options.ignore))
        self._reporting.evidence.is_resume = True

    def compare_nothing(self, reason: str) -> None:
        """For a resume whose steps are bound to differ from the recorded ones."""
        self.start_comparing(None, {}, reason, None, None)

    @property
    def has_reference(self) -> bool:
        return self._verification.progress.recorded

    def mark_unverifiable(self, reason: str) -> None:
        progress = self._verification.progress
        progress.unverifiable = progress.unverifiable or reason

    def ignore_metrics(self, change: str) -> None:
        self._verification.ignore_metrics(change)

    def check_coverage(self, coverage: Coverage) -> None:
        if self._reporting.evidence.is_resume and (unseen := coverage.unseen()):
            self.mark_unverifiable(f"the fingerprints do not cover all that is trained: {unseen}")

    def judge_data(self, confirmation: Confirmation, when: When, checkpoint: Any) -> None:
        """Other data counts only if no recorded step follows: a loader that restores its own position differs too."""
        progress = self._verification.progress
        if not confirmation.differing:
            progress.data_compared = confirmation.compared
        elif confirmation.excuse:
            progress.excuse = confirmation.excuse
            progress.unverifiable = progress.unverifiable or (None if self.has_reference else confirmation.excuse)
        elif not self.has_reference:
            differing = {"batch": confirmation.differing}
            self.add_finding(Finding("restore", when, (self._ranks.rank,), differing, checkpoint=str(checkpoint or "")))

    def wants(self, batch: int) -> bool:
        verification = self._verification
        is_compared = not verification.progress.ended and batch % verification.every_n_steps == 0
        return is_compared or batch % self._options.every_n_steps == 0

    def add(self, when: When, sample: Sample) -> None:
        self._in_flight.append((when, sample, time.monotonic()))

    def add_finding(self, finding: Finding) -> None:
        self._findings.append(finding)

    def add_parameters(self, when: When, digests: Any) -> None:
        self._replicas.add(when, digests)

    def poll(self, *, may_pile: bool = False) -> None:
        """Takes in the steps whose digests have arrived. A single rank has nobody to wait for, and acts at once."""
        was_comparing = not self._verification.progress.ended or self._verification.progress.may_regain
        flight = self._in_flight
        now = time.monotonic()
        has_room = len(flight) <= _STEPS_IN_FLIGHT and now < self._pile_ends_at
        if may_pile and has_room and not (was_comparing or self._prompt_steps):
            return
        self._pile_ends_at = now + _SECONDS_OF_A_PILE
        self._prompt_steps = max(self._prompt_steps - 1, 0)
        self._take_in_while(lambda: flight[0][1].ready() or self._is_overdue())
        if was_comparing and self._ranks.size == 1:
            self._settle([self._verification.progress], self._findings, final=False)

    def _is_overdue(self) -> bool:
        flight = self._in_flight
        return len(flight) > _STEPS_IN_FLIGHT and time.monotonic() - flight[0][2] > _SECONDS_IN_FLIGHT

    def _take_in_while(self, is_next_due: Callable[[], bool] = lambda: True) -> None:
        while self._in_flight and is_next_due():
            self._take_in()
        if self._writer:
            self._writer.write()

    def _take_in_arrived(self) -> None:
        """Neither waits for the device nor fails with it."""
        self._take_in_while(lambda: not self._reporting.raised and _has_arrived(self._in_flight[0][1]))

    def _take_in(self) -> None:
        when, sample, _ = self._in_flight.popleft()
        record = sample.record(when)
        self._hazards.check(when.batch, self._verification, self._writer)
        if UNSAVED in record.groups and self._lost_values.is_undecided:
            self._lost_values.judge(self._verification.matches_of(record, UNSAVED))
            self._update_lost_values()
        if not self._verification.progress.ended:
            for finding in self._verification.compare(record):
                self._add_difference(finding)
        # At the end, rank 0 alone may load the best weights.
        if self._ranks.size > 1 and "param" in record.groups and when.moment != END:
            self._replicas.add(when, sample.digests()["param"])
        if self._writer:
            self._writer.append(record)

    def _update_lost_values(self) -> None:
        self._verification.progress.lost = self._lost_values.names
        self._verification.progress.may_regain = self._lost_values.is_undecided

    def _add_difference(self, finding: Finding) -> None:
        if finding.changes_training not in self._found_sorts:  # only the first of a sort is ever shown
            self._found_sorts.add(finding.changes_training)
            self._findings.append(replace(finding, advice=self._hazards.advice() + self._advice.on(finding)))
            self._mark(finding)  # at once, as a kill may come before the ranks agree

    def compare_end_of_data(self, last: When) -> None:
        """A pass has run out of batches after `last`. Not for one that a limit or a stop has ended."""
        if self._verification.progress.ended:
            return
        self._take_in_while()
        if finding := self._verification.compare_end_of_data(last):
            self._add_difference(finding)
        if self._ranks.size == 1:
            self._settle([self._verification.progress], self._findings, final=False)

    def compare_empty_data(self, place: Place, checkpoint: Any) -> None:
        """A resume has no batch at all. That is a difference if the checkpoint's writer went on."""
        with suppress(UnreadableError):
            if reference := find_reference(self._store.holding(place.segment, checkpoint), place):
                step = next(record.when for record in reference.records if record.when.moment == STEP)
                self.add_finding(replace(data_ended_early(step, self._ranks.rank), ends_run=True))

    def agree(self, *, final: bool = False) -> None:
        """Called on all ranks at the same step. Raises on all of them, or on none."""
        self._take_in_while()
        self._update_lost_values()
        everyones = self._ranks.exchange((self._verification.progress, self._findings, self._replicas.summary()))
        findings = [finding for _, found, _ in everyones for finding in found]
        findings += filter(None, [self._replicas.check([summary for _, _, summary in everyones])])
        self._settle([progress for progress, _, _ in everyones], findings, final=final)

    def _settle(self, everyones: list[Progress], findings: list[Finding], *, final: bool) -> None:
        self._judge(everyones, findings, final=final)
        if self._reporting.raised:
            raise self._reporting.raised

    def _judge(self, everyones: list[Progress], findings: list[Finding], *, final: bool) -> None:
        """Hands what all ranks have found to the report."""
        self._findings = []
        reporting = self._reporting
        for progress in everyones:
            reporting.evidence.add_environment_changes(progress.environment_changes)
        excuses = [progress.excuse for progress in everyones if progress.excuse]
        if findings and excuses:
            reporting.excuse(excuses[0])
        for finding in earliest_of_each_sort(findings):
            reporting.add_finding(finding)
            self._mark(finding)
            if finding.changes_training or reporting.raised:
                self._verification.stop(finding.when.batch)
                everyones = self._ranks.exchange(self._verification.progress)
            if reporting.raised:
                break
        self._verification.confirm_matches()
        reporting.update(everyones, is_final=final)
        if self._writer and reporting.evidence.is_resume:
            report = reporting.report
            verdict = Verdict(status=report.status, verified_steps=report.verified_steps, is_final=reporting.is_final)
            self._writer.note_verdict(verdict)

    def _mark(self, finding: Finding) -> None:
        """Marks the records after a difference, so that no resume from an earlier checkpoint is compared with them."""
        sort = finding.changes_training
        batch = finding.when.batch
        if self._writer and finding.check == "restore":  # no checkpoint of this segment is earlier
            self._writer.mark_diverged(None)
        elif self._writer and batch < self._marked.get(sort, batch + 1):
            self._marked[sort] = batch
            self._writer.mark_diverged(batch)

    def bookmark(self) -> Bookmark:
        """Syncs the records so far, and tells where the next one will lie."""
        self._prompt_steps = _PROMPT_STEPS_AFTER_SAVE
        self._take_in_arrived()  # after an exception, the ranks have not agreed
        if self._unwritten_from is not None:
            return Bookmark(part_name(self._unwritten_from, 0), 0)
        return self._writer.bookmark() if self._writer else Bookmark("", 0)

    def sync(self) -> None:
        if self._writer:
            self._writer.sync()

    def close(self) -> None:
        """Also reached after an exception, when the other ranks cannot be asked and the device may be broken."""
        try:
            self._take_in_arrived()
            if self._ranks.size == 1 and not self._reporting.raised:
                self._judge([self._verification.progress], self._findings, final=True)
        finally:
            if self._writer:
                self._writer.close()


def _has_arrived(sample: Sample) -> bool:
    try:
        return sample.ready()
    except RuntimeError:
        return False
