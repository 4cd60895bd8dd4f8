"""Rule 1: compares a run with the callback to one without, by how their draws relate and never by their values."""

from collections import defaultdict
from functools import lru_cache
from itertools import combinations

from tests.differential import allowances
from tests.differential.launcher import SEED, RunFailed


class Harm(AssertionError):
    """Hypothesis shrinks and reports each subclass on its own."""


class Crashed(Harm):
    pass


class OtherBatches(Harm):
    pass


class OtherCoverage(Harm):
    pass


class BecameEqual(Harm):
    pass


class CameApart(Harm):
    pass


class OtherCalls(Harm):
    pass


@lru_cache(256)  # shrinking comes to one program by many ways
def harms(launcher, program, callback, seed=SEED):
    """Every broken relation, the gravest kind first. `seed` is that of the run with the callback."""
    stock = launcher.observe(program)
    try:
        ours = launcher.observe(program, callback, seed)
    except RunFailed as error:
        return [Crashed(f"it runs only without the callback:\n{error}")]
    return [*_batches(stock, ours)] or [
        *_coverage(program, stock, ours),
        *_repeats(stock, ours),
        *_relations(program, stock, ours),
        *_calls(program, stock, ours),
    ]


def _batches(stock, ours):
    for place in sorted(stock.draws.keys() | ours.draws.keys()):
        before, after = (len(run.draws.get(place, ())) for run in (stock, ours))
        if before != after:
            yield OtherBatches(f"{place}: {before} values without the callback, and {after} with it")


def _coverage(program, stock, ours):
    for key, before in sorted(stock.coverage.items()):
        (stage, number, fit, turn), after = key, ours.coverage[key]
        is_partial = stage == "val" and turn == 0 and program.sanity_check
        if is_partial or allowances.may_cover_otherwise(program, stage, number):
            continue
        # Readers who slice different shuffles miss samples, and which ones is up to the seed.
        if before != after and (_is_even(before) or _is_even(after)):
            yield OtherCoverage(
                f"{stage} loader {number} (fit {fit}, pass {turn}): its {before.total()} samples are "
                f"{len(before)} different ones without the callback, and {len(after)} with it"
            )


def _is_even(samples):
    return set(samples) == set(range(len(samples))) and len(set(samples.values())) == 1


def _repeats(stock, ours):
    for place, series in sorted(stock.draws.items()):
        before, after = len(set(series)), len(set(ours.draws[place]))
        if before != after:
            kind = BecameEqual if after < before else CameApart
            yield kind(f"{place}: {before} different values without the callback, and {after} with it")


def _meetings(run):
    """The pairs of places that have a value in common, and whether they agree from their start on."""
    places = defaultdict(set)
    for place, series in run.draws.items():
        for value in series:
            places[value].add(place)
    pairs = {pair for group in set(map(frozenset, places.values())) for pair in combinations(sorted(group), 2)}
    return {(a, b): all(x == y for x, y in zip(run.draws[a], run.draws[b], strict=False)) for a, b in sorted(pairs)}


def _relations(program, stock, ours):
    """Series that merely overlap without the callback read one stream from different positions: no promise."""
    before, after = _meetings(stock), _meetings(ours)
    for (a, b), agree in after.items():
        if (a, b) not in before and not allowances.may_become_equal(program, a, b):
            yield BecameEqual(
                f"{a}\nand {b}\ndiffer without the callback, and {'agree' if agree else 'overlap'} with it"
            )
    for (a, b), agree in before.items():
        if agree and not after.get((a, b)) and not allowances.may_come_apart(program, a, b):
            yield CameApart(f"{a}\nand {b}\nagree without the callback, and differ with it")


def _calls(program, stock, ours):
    for call in sorted(stock.calls.keys() | ours.calls.keys(), key=str):
        before, after = stock.calls[call], ours.calls[call]
        if before != after and not allowances.may_be_called_otherwise(program, call):
            yield OtherCalls(f"{call}: {before} calls without the callback, and {after} with it")
