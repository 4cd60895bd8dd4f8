"""Sums up how two stored runs differ, over all their steps and ranks."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_det.diagnose.stored.ledgers import History
from lightning_det.ledger.comparison import Pair, all_pairs
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.record import END, STEP, VALIDATION, When


@dataclass
class Comparison:
    first: Finding | None = None
    first_in_training: Finding | None = None
    # By `When.order`: when it was, and whether each recorded kind differs on any rank.
    steps: dict[tuple[int, int], tuple[When, dict[str, bool]]] = field(default_factory=dict)
    # The names that differed before the training did, by kind.
    harmless: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    # Where each metric first differed.
    metrics: dict[str, Finding] = field(default_factory=dict)
    # The generators that differ, but that neither run drew from. Unseeded ones do, so they count as no difference.
    idle: set[str] = field(default_factory=set)
    # The buffers that differ, but are caches.
    caches: set[str] = field(default_factory=set)
    # For each run, the records that the other lacks and that count as no difference.
    unmatched: tuple[set[When], set[When]] = field(default_factory=lambda: (set(), set()))

    @property
    def batches(self) -> list[When]:
        return [when for _, (when, _) in sorted(self.steps.items()) if when.moment == STEP]


def described(finding: Finding) -> dict[str, Any]:
    when = finding.when
    return {
        "step": when.step,
        "epoch": when.epoch,
        "batch_idx": when.batch_idx,
        "validation": when.moment == VALIDATION,
        "end": when.moment == END,
        "rank": finding.ranks[0],
        "ranks": list(finding.ranks),
        "kind": finding.kind,
        "names": list(finding.differing[finding.kind]),
        "kinds": {kind: list(names) for kind, names in finding.differing.items()},
    }


def compare(a: History, b: History) -> Comparison:
    result = Comparison()
    findings = []
    for rank in range(min(len(a.tip.ranks), len(b.tip.ranks))):
        findings += _compare_rank(a, b, rank, result)
    result.first = _earliest(findings)
    result.first_in_training = _earliest([finding for finding in findings if finding.changes_training])
    return result


def _earliest(findings: list[Finding]) -> Finding | None:
    """Names all ranks that found the same."""
    if not findings:
        return None
    first = min(findings, key=lambda finding: finding.earliness)
    return replace(first, ranks=tuple(finding.ranks[0] for finding in findings if finding.earliness == first.earliness))


def _compare_rank(a: History, b: History, rank: int, result: Comparison) -> list[Finding]:
    """Fills in `result`. Returns the rank's first difference, and the first in the training if that is a later one."""
    idle = _idle_rngs(a, b, rank)
    ignored = Ignored([*a.ignore, *b.ignore])

    def is_ignored(kind: str, name: str) -> bool:
        if kind == "rng" and name in idle:
            result.idle.add(name)
            return True
        return ignored.covers(kind, name)

    findings: list[Finding] = []
    have_common_step = False  # either ledger may begin later than the other
    for pair in all_pairs(a.records(rank), b.records(rank), is_ignored):
        if pair.expected and pair.found:
            have_common_step |= pair.when.moment == STEP
            result.caches.update(pair.caches)
        elif not (have_common_step and pair.differing):
            result.unmatched[0 if pair.expected else 1].add(pair.when)
            continue
        when = pair.expected.when if pair.expected else pair.when  # where the counters differ, A's are shown
        _add_kinds(result.steps.setdefault(when.order, (when, {}))[1], pair)
        for name in pair.differing.get("metric", ()):
            result.metrics.setdefault(name, Finding("replay", when, (rank,), {"metric": (name,)}))
        if pair.differing and not (findings and findings[-1].changes_training):
            finding = Finding("replay", when, (rank,), pair.differing)
            if finding.changes_training or not findings:
                findings.append(finding)
            if not finding.changes_training:
                for kind, names in pair.differing.items():
                    result.harmless[kind].update(dict.fromkeys(names))
    return findings


def _add_kinds(differs: dict[str, bool], pair: Pair) -> None:
    if pair.expected and pair.found:
        for kind in pair.expected.groups | pair.found.groups:
            differs.setdefault(kind, False)
    differs.update(dict.fromkeys(pair.differing, True))


def _idle_rngs(a: History, b: History, rank: int) -> set[str]:
    """The generators that keep one state throughout each run. It takes two steps to know that."""
    names = set[str]()
    drawn = set[str]()
    most = 0
    for history in (a, b):
        states: dict[str, bytes] = {}
        groups = (record.groups["rng"] for record in history.records(rank) if "rng" in record.groups)
        for count, group in enumerate(groups, 1):
            drawn |= {name for name, state in group.tag_of_each() if states.setdefault(name, state) != state}
            most = max(most, count)
        names |= states.keys()
    return names - drawn if most > 1 else set()
