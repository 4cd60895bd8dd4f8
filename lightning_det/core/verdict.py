"""The verdict on a run, as a pure function of what its ranks have found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_det.core.options import Policy, Requirement
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.report import DivergenceError, Report, Status
from lightning_det.ledger.verification import Progress
from lightning_det.state.user.advice import listed


@dataclass
class Evidence:
    """What is known of the run as a whole. What each rank has compared is in its `Progress`."""

    is_resume: bool = False
    only_loads: bool = False  # the run was given a checkpoint, and has no training batch
    skipped_hooks: bool = False  # the checkpoint was at the run's limit, so the hooks after its save never ran
    new_branch: str | None = None
    accepted_change: str | None = None  # how the state differs from the checkpoint's, where that is no alarm
    environment_changes: list[str] = field(default_factory=list)
    expects_differences: bool = False  # the user has been told why
    divergence: DivergenceError | None = None  # the first

    def add_environment_changes(self, changes: Sequence[str]) -> None:
        self.environment_changes = list(dict.fromkeys([*self.environment_changes, *changes]))


def stops_the_run(finding: Finding, evidence: Evidence, policy: Policy) -> bool:
    if policy != "auto":
        return policy == "raise"
    is_excused = evidence.environment_changes or evidence.expects_differences or finding.check == "replica"
    return finding.changes_training and not is_excused


def verdict(evidence: Evidence, ranks: Sequence[Progress], *, is_final: bool) -> Report:
    """`is_final` says that nothing more will be compared."""
    lost = list(dict.fromkeys(name for progress in ranks for name in progress.lost)) if evidence.is_resume else []
    slowest = min(ranks, key=lambda progress: progress.matched)
    if evidence.divergence:
        reason = str(evidence.divergence).partition("\n")[0].removesuffix(".")
        return Report("diverged", reason, slowest.matched, evidence.divergence, lost)
    if evidence.only_loads:
        return Report(reason="this fit has no training batches, so it only loaded the checkpoint")
    if not evidence.is_resume:
        return Report()

    status: Status
    obstacle = obstacle_in(ranks)
    if obstacle:
        status = "unverifiable"
        reason = obstacle
    elif slowest.matched and slowest.steps:
        status = "verified"
        reason = _what_matched(evidence, ranks, slowest.matched, slowest.steps, slowest.other_length)
    else:
        status = "restored"
        reason = f"{_what_was_restored(evidence, slowest)}; {_why_no_step_matched(evidence, ranks, is_final)}"
    if lost and not obstacle:
        status = "partial"
        reason += f"; but training had changed {listed(lost)}, and that was not restored"
    if evidence.skipped_hooks:
        reason += "; the run is at its limit, so the fit was skipped, and the hooks after the save did not run"
    if evidence.environment_changes:
        reason += f"; the environment has changed: {'; '.join(evidence.environment_changes)}"
    return Report(status, reason, slowest.matched, None, lost)


def falls_short(status: Status, required: Requirement | None, ranks: Sequence[Progress], *, is_final: bool) -> bool:
    """Whether a run with this status can no longer reach the required one."""
    if required is None or status in ("fresh", "verified", required):
        return False
    if is_final or status in ("diverged", "unverifiable"):
        return True
    is_lost_for_good = any(progress.lost and not progress.may_regain for progress in ranks)
    has_no_proof = any(progress.ended and not progress.matched for progress in ranks)
    return is_lost_for_good or (required == "verified" and has_no_proof)


def obstacle_in(ranks: Sequence[Progress]) -> str | None:
    """Why some rank's steps prove nothing."""
    return next((progress.unverifiable for progress in ranks if progress.unverifiable), None)


def _what_matched(
    evidence: Evidence, ranks: Sequence[Progress], count: int, steps: tuple[int, int], other_length: str | None
) -> str:
    first, last = steps
    noun = "step" if count == 1 else "steps"
    record = f"the first run of the branch {evidence.new_branch!r}" if evidence.new_branch else "the ledger"
    on_ranks = f" on all {len(ranks)} ranks" if len(ranks) > 1 else ""
    which = f"step {first}" if first == last else f"steps {first}-{last}"
    text = f"{count} replayed {noun} matched {record} bit for bit{on_ranks} ({which})"
    caches = dict.fromkeys(name for progress in ranks for name in progress.caches)
    if caches:
        text += f"; buffers that change their size were not compared: {', '.join(caches)}"
    return f"{text}; {other_length}" if other_length else text


def _what_was_restored(evidence: Evidence, slowest: Progress) -> str:
    text = "the state matches the checkpoint's fingerprints"
    if evidence.accepted_change:
        text += f", except that {evidence.accepted_change}"
    if slowest.data_compared:
        text += f", and so do {slowest.data_compared}"
    return text


def _why_no_step_matched(evidence: Evidence, ranks: Sequence[Progress], is_final: bool) -> str:
    if all(progress.recorded for progress in ranks):
        return f"no recorded step {'was' if is_final else 'has yet been'} replayed"
    why = f"the branch {evidence.new_branch!r} starts here" if evidence.new_branch else "no later step was recorded"
    return f"{why}, so there was nothing to compare"
