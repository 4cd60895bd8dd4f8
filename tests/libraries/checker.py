"""What must hold for every pipeline."""

from collections import Counter

import pytest

from tests.libraries.fits import EPOCHS, SAVES, fit, prepare_rank
from tests.libraries.program import SAMPLES, Persistent
from tests.support.processes import on_ranks


def layouts(*programs, on_one_rank=()):
    """Parametrizes a test with each program, on 1 and 3 ranks, with 0 and 2 workers.

    Three ranks cost three times as much, so variants that share their samples out as another does are `on_one_rank`.
    """
    cases = [
        pytest.param(program, ranks, workers, id=f"{program.__name__}-{ranks}ranks-{workers}workers")
        for program in (*programs, *on_one_rank)
        for ranks in ((1, 3) if program in programs else (1,))
        for workers in ((2,) if issubclass(program, Persistent) else (0, 2))
    ]
    return pytest.mark.parametrize(("program", "ranks", "workers"), cases)


def _run(function, root, program, ranks, workers):
    (root / "data").mkdir()
    program.write(root / "data")
    return on_ranks(function, root, program, ranks, workers, ranks=ranks)


def _all_fits(root, program, ranks, workers):
    prepare_rank(ranks)
    outcomes = {name: fit(program, root, workers, name, det=name == "whole") for name in ("stock", "whole")}
    for name in SAVES:
        outcomes[name] = fit(program, root, workers, name, resume=root / "whole" / f"{name}.ckpt")
    return outcomes


def _one_epoch(root, program, ranks, workers):
    prepare_rank(ranks)
    return fit(program, root, workers, "whole", epochs=1)


def orders(outcomes):
    """The samples' numbers by epoch, rank and batch."""
    return [
        [[[int(row[0]) for row in rows] for at, rows in outcome.seen if at == epoch] for outcome in outcomes]
        for epoch in range(EPOCHS)
    ]


def coverage(outcomes):
    return [Counter(number for rank in epoch for batch in rank for number in batch) for epoch in orders(outcomes)]


def sharing(outcomes):
    """What another seed leaves as it is: who gets how much, and which ranks and epochs have the same order."""
    passes = [rank for epoch in orders(outcomes) for rank in epoch]
    return coverage(outcomes), [list(map(len, each)) for each in passes], list(map(passes.index, passes))


def assert_shares_alike(program, stock, whole):
    if program.covers_all:
        assert coverage(stock) == [Counter(range(SAMPLES))] * EPOCHS, "the pipeline itself loses or repeats samples"
    view = orders if program.seeds_itself else sharing
    assert view(whole) == view(stock), "the callback changes how the samples are shared"


def faults_of_resume(name, whole, resumed):
    rest = whole.seen[whole.saved_after[name] :]
    assert rest, "nothing follows the checkpoint"
    if resumed.seen != rest:
        same = next((at for at, (a, b) in enumerate(zip(resumed.seen, rest, strict=False)) if a != b), None)
        yield f"other samples ({len(resumed.seen)} batches for {len(rest)}, first difference at {same})"
    if resumed.weights != whole.weights:
        yield "other weights"
    if (resumed.status, resumed.verified_steps) != ("verified", len(rest)):
        yield f"{resumed.status} after {resumed.verified_steps} of {len(rest)} steps: {resumed.reason}"


def assert_unharmed_and_exact(root, program, ranks, workers, *, may_warn=False):
    """Runs the program without the callback, with it, and again from each checkpoint."""
    by_rank = _run(_all_fits, root, program, ranks, workers)
    stock, whole = ([outcomes[name] for outcomes in by_rank] for name in ("stock", "whole"))
    assert_shares_alike(program, stock, whole)
    faults = [
        f"{name}, rank {rank}: {fault}"
        for name in SAVES
        for rank, outcomes in enumerate(by_rank)
        for fault in faults_of_resume(name, outcomes["whole"], outcomes[name])
    ]
    assert not faults, "\n".join(faults)
    assert [outcome.status for outcome in whole] == ["fresh"] * ranks
    said = [text for outcome in whole for text in outcome.warnings]
    assert may_warn or not said, f"the whole run warns: {said}"


def assert_warns_of_entropy(root, program, workers, argument):
    """Once, before the first step."""
    [outcome] = _run(_one_epoch, root, program, 1, workers)
    assert outcome.seen
    count = sum(argument in text for text in outcome.warnings)
    assert count == 1, f"{count} warnings name {argument!r}: {outcome.warnings}"
    assert any(argument in text for text in outcome.warnings_at_start), "the warning comes after the first step"
