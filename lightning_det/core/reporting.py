"""Acts on the verdict, alike on all ranks: keeps the report up to date, warns, and raises."""

from collections.abc import Callable
from dataclasses import replace

from lightning_det.core.explanation import error_for
from lightning_det.core.messages import Messages
from lightning_det.core.options import Options
from lightning_det.core.phrases import Phrases
from lightning_det.core.verdict import Evidence, falls_short, obstacle_in, stops_the_run, verdict
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.report import Report
from lightning_det.ledger.verification import Progress


class Reporting:
    def __init__(
        self,
        report: Report,
        options: Options,
        messages: Messages,
        phrases: Phrases,
        log: Callable[[dict[str, float]], None],
    ) -> None:
        self.report = report
        self.evidence = Evidence()
        self.raised: RuntimeError | None = None  # the difference, or the unmet `require`, that has stopped the run
        self.is_final = False  # whether the comparison has ended
        self._options = options
        self._log = log
        self._messages = messages
        self._phrases = phrases
        self._announced_status: str | None = None
        self._warned_sorts: set[tuple[bool, bool]] = set()

    def name_limit(self, cause: str, way_out: str) -> None:
        """Differences are to be expected in such a run, so they only warn."""
        self.excuse(f"this run cannot be resumed exactly: {cause}. {way_out.removesuffix('.')}")

    def excuse(self, text: str) -> None:
        self.evidence.expects_differences = True
        self._messages.warn(f"{text}.")

    def expect_no_steps(self) -> None:
        """For a job's fit that had finished. It is only loaded, so there is no step for `require` to ask proof of."""
        if self._options.require:
            self._options = replace(self._options, require="restored")

    def add_finding(self, finding: Finding) -> None:
        """Warns once of each sort of difference. One that stops the run is kept in `raised`."""
        evidence = self.evidence
        is_of_replicas = finding.check == "replica"
        stops = stops_the_run(finding, evidence, self._options.on_divergence)
        error = error_for(finding, self._phrases, [] if is_of_replicas else evidence.environment_changes, stops=stops)
        if not evidence.divergence:
            evidence.divergence = error
            self._write(verdict(evidence, [Progress()], is_final=False))  # the warning may be turned into an error
        sort = (is_of_replicas, finding.changes_training)
        if stops:
            self.raised = error
        elif sort not in self._warned_sorts:
            self._warned_sorts.add(sort)
            self._messages.warn(str(error))

    def update(self, ranks: list[Progress], *, is_final: bool) -> None:
        is_final = is_final or all(progress.ended and not progress.may_regain for progress in ranks)
        report = self.report
        self._write(verdict(self.evidence, ranks, is_final=is_final))
        if report.status == "unverifiable":
            self._messages.warn(f"{obstacle_in(ranks)}.")
        if not self.raised and falls_short(report.status, self._options.require, ranks, is_final=is_final):
            self.raised = self._unmet_requirement()
        self.is_final = is_final or bool(self.raised)
        if self.evidence.is_resume and self.is_final and self._announced_status != report.status:
            self._announce()

    def _unmet_requirement(self) -> RuntimeError:
        report = self.report
        if report.status == "restored":
            way_out = 'After a stop signal or a finished run, no later step can be compared: pass require="restored".'
        else:
            way_out = "Resume from another checkpoint, or leave out require to accept this one."
        message = f'This resume is "{report.status}", but require="{self._options.require}": {report.reason}. {way_out}'
        error = RuntimeError(message)
        error.__cause__ = report.divergence
        return error

    def _announce(self) -> None:
        """Loggers take only numbers, so the status is part of a name."""
        report = self.report
        self._announced_status = report.status
        self._messages.inform(f"resume {report.status}: {report.reason}.")
        self._log({f"lightning_det/status/{report.status}": 1, "lightning_det/verified_steps": report.verified_steps})

    def _write(self, latest: Report) -> None:
        """In place, since the user may hold the report."""
        vars(self.report).update(vars(latest))


def earliest_of_each_sort(findings: list[Finding]) -> list[Finding]:
    """In the order of their steps. Ranks that found the very same thing are named together."""
    merged: dict[tuple[str, bool], Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.earliness, finding.check == "replica")):
        sort = (finding.check, finding.changes_training)
        first = merged.setdefault(sort, finding)
        if first is not finding and first.earliness == finding.earliness:
            merged[sort] = replace(first, ranks=first.ranks + finding.ranks)
    return list(merged.values())
