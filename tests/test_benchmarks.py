"""The benchmarks' intervals hold the true ratio as often as they say, and their floor leaves a fit alone."""

import random

import torch

from benchmarks import models
from benchmarks.fitting import BARE, STOCK, fit, repeating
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


def test_the_bare_calls_train_as_a_stock_trainer_and_put_the_flags_back():
    def weights(contender, steps):
        torch.manual_seed(0)
        model, batch = models.one_layer()
        fit(contender, model, repeating(*batch), max_steps=steps)
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    assert torch.equal(weights(BARE, 3), weights(STOCK, 3))
    assert not torch.equal(weights(BARE, 3), weights(STOCK, 2))
    assert not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)
