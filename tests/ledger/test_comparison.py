"""A resume and `diff` find the same differences in the same records."""

from dataclasses import replace

import pytest

from lightning_det.ledger.comparison import all_pairs
from lightning_det.ledger.reader import Reference
from lightning_det.ledger.record import END, EPOCH_END, STEP, VALIDATION, Record, When, group_of
from lightning_det.ledger.verification import Verification


def record(batch, moment=STEP, **digests):
    groups = {kind: group_of(kind, (kind,), [digest]) for kind, digest in digests.items()}
    return Record(When(batch, moment, batch, 0, batch), groups)


def uncompared(record, kind):
    return replace(record, uncompared=frozenset({(kind, kind)}))


CASES = {
    "a cache": ([uncompared(record(1, buffer=1), "buffer")], [record(1, buffer=2)], []),
    "a gradient beside a cache": (
        [uncompared(record(1, buffer=1, grad=1), "buffer")],
        [record(1, buffer=2, grad=2)],
        [{"grad": ("grad",)}],
    ),
    "a skipped step": ([record(1), record(2)], [record(2)], [{"position": ()}]),
    "a step between another's records": ([record(1), record(2)], [replace(record(2), every_n_steps=2)], []),
    "a step that a kill has lost": ([record(1), record(2)], [replace(record(2), first_batch=2)], []),
    "equal": ([record(1, loss=1)], [record(1, loss=1)], []),
    "another loss": ([record(1, loss=1)], [record(1, loss=2)], [{"loss": ("loss",)}]),
    "a metric of one run": ([record(0, VALIDATION, metric=1)], [record(0, VALIDATION)], []),
    "a validation of one run": ([record(0, VALIDATION), record(1)], [record(1)], [{"validation": ()}]),
    "a last validation of one run": ([record(0, VALIDATION), record(0, END)], [record(0, END)], [{"validation": ()}]),
    "an epoch's end in one run": ([record(0, EPOCH_END), record(1)], [record(1)], [{"position": ()}]),
    "a stop at an epoch's end": ([record(0, EPOCH_END), record(1)], [record(0, END)], []),
    "a kill": ([record(0, VALIDATION), record(1)], [], []),
}


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_resume_and_diff_agree(case, is_swapped):
    *runs, expected = CASES[case]
    a, b = ([record(0), *run] for run in (reversed(runs) if is_swapped else runs))
    replay = Verification(0, Reference({}, iter(a), 0))
    assert [finding.differing for each in b for finding in replay.compare(each)] == expected
    pairs = list(all_pairs(iter(a), iter(b), lambda kind, name: False))
    assert [pair.differing for pair in pairs if pair.differing] == expected
    assert [pair.expected for pair in pairs if pair.expected] == a
    assert [pair.found for pair in pairs if pair.found] == b
