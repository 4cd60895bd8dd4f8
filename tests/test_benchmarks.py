"""The interval that the benchmarks give with a ratio holds the true one as often as it says."""

import random

from benchmarks.timing import ratio_of


def share_that_holds(ratio, rounds):
    """Each round costs 2% more than its yardstick, on a host whose speed drifts far more than that."""
    generator = random.Random(0)
    held = 0
    for _ in range(400):
        speeds = [generator.uniform(1, 2) for _ in range(rounds)]
        yardstick = [speed * generator.lognormvariate(0, 0.02) for speed in speeds]
        seconds = [1.02 * speed * generator.lognormvariate(0, 0.02) for speed in speeds]
        found = ratio_of(seconds, yardstick)
        held += found.low <= ratio <= found.high
    return held / 400


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    assert 0.92 < share_that_holds(1.02, 8) < 0.98


def test_enough_rounds_tell_2_percent_from_none():
    assert share_that_holds(1, 60) < 0.02
