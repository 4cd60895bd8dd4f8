"""Pairs the records of two runs, and tells what differs. A resume, `diff`, `check` and `replay` all compare here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning_det.ledger.record import END, EPOCH_END, KINDS, SEPARATE_KINDS, STEP, VALIDATION, Group, Record, When

Differing = dict[str, tuple[str, ...]]  # the names that differ, by kind
IsIgnored = Callable[[str, str], bool]  # takes a kind and a name

_NO_GROUP = Group((), 0, b"")


@dataclass
class Pair:
    """Both runs' records of one moment. One of them is None where that run has no such record."""

    when: When
    expected: Record | None
    found: Record | None
    differing: Differing
    caches: tuple[str, ...] = ()  # the buffers that differ, but that one of the runs has marked as uncompared


class Comparer:
    """Is given one run's records in order, and reads the `recorded` ones only as far as it needs them.

    The recorded run is known from `first_batch` on.
    """

    def __init__(self, recorded: Iterator[Record], first_batch: int = 0) -> None:
        self._recorded = recorded
        self._first_batch = first_batch
        self.upcoming = next(recorded, None)

    def stop(self) -> None:
        self.upcoming = None

    def pairs_up_to(self, found: Record, is_ignored: IsIgnored) -> Iterator[Pair]:
        """First the earlier records that only the recorded run has, then `found` with its partner, if it has one."""
        while (expected := self.upcoming) and expected.when.order < found.when.order:
            self.upcoming = next(self._recorded, None)
            yield Pair(expected.when, expected, None, _absence(expected, found))
        if expected and expected.when.order == found.when.order:
            self.upcoming = next(self._recorded, None)
            yield _paired(expected, found, is_ignored)
        elif expected and found.when.batch >= self._first_batch:
            yield Pair(found.when, None, found, _absence(found, expected))
        else:  # outside the recorded span: a resume may repeat the validation that it was saved in
            yield Pair(found.when, None, found, {})


def all_pairs(recorded: Iterator[Record], others: Iterator[Record], is_ignored: IsIgnored) -> Iterator[Pair]:
    """Compares two stored runs. Every record of either run is in one pair."""
    comparer = Comparer(recorded)
    for found in others:
        yield from comparer.pairs_up_to(found, is_ignored)
    expected = comparer.upcoming
    while expected:
        yield Pair(expected.when, expected, None, {})
        expected = next(recorded, None)


def _absence(record: Record, instead: Record) -> Differing:
    """The difference, if any, where one run has `record` and the other goes straight on to `instead`."""
    if not _must_be_in_both(record, instead):
        return {}
    return {"validation" if record.when.moment == VALIDATION else "position": ()}


def _must_be_in_both(record: Record, instead: Record) -> bool:
    when = record.when
    if when.moment == STEP:
        return record.writer_records(when.batch) and instead.writer_records(when.batch)
    if when.moment == END:  # one run may be longer than the other
        return False
    if not (record.has_exact_events and instead.has_exact_events):
        return False
    # A run that stops at an epoch's last batch may not have found out that its loader is exhausted.
    return not (when.moment == EPOCH_END and instead.when.order == when._replace(moment=END).order)


def _paired(expected: Record, found: Record, is_ignored: IsIgnored) -> Pair:
    uncompared = expected.uncompared | found.uncompared
    caches: dict[str, None] = {}

    def is_left_out(kind: str, name: str) -> bool:
        if is_ignored(kind, name):
            return True
        if kind == "buffer" and (kind, name) in uncompared:
            caches[name] = None
        return (kind, name) in uncompared

    differing = _differences(expected, found, is_left_out)
    return Pair(found.when, expected, found, differing, tuple(caches))


def _differences(expected: Record, found: Record, is_ignored: IsIgnored) -> Differing:
    """The kinds come in their order within a step, so the first is the likeliest cause of the others."""
    differing = {}
    counters = ("step", "epoch", "batch_idx") if found.when.moment != END else ()
    if moved := tuple(name for name in counters if getattr(expected.when, name) != getattr(found.when, name)):
        differing["position"] = moved
    for kind in KINDS:
        old = expected.groups.get(kind, _NO_GROUP)
        new = found.groups.get(kind, _NO_GROUP)
        if old.digest == new.digest:
            continue
        names = _changed_names(old, new)
        if not names and kind not in SEPARATE_KINDS:  # the short tags are all equal, so any name may be the cause
            if not any(is_ignored(kind, name) for name in new.names):
                differing[kind] = ()
            continue
        if kind in SEPARATE_KINDS or kind in expected.kinds_with_other_names ^ found.kinds_with_other_names:
            in_both = set(old.names) & set(new.names)
            names = [name for name in names if name in in_both]
        if kept := tuple(name for name in names if not is_ignored(kind, name)):
            differing[kind] = kept
    return differing


def _changed_names(old: Group, new: Group) -> list[str]:
    """The names whose tags differ, or that only one group has."""
    changed = set(old.tag_of_each()) ^ set(new.tag_of_each())
    return list(dict.fromkeys(name for name, tag in new.tag_of_each() + old.tag_of_each() if (name, tag) in changed))
