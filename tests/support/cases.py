"""Keeps a wide matrix of cases within the time of `make test`."""

import pytest


def partly_slow(cases):
    """Every second case runs under `make test-slow`."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (number % 2)) for number, case in enumerate(cases)]


def first_and_slow(cases):
    """All but the first case run under `make test-slow`."""
    return [pytest.param(case, marks=[pytest.mark.slow] * bool(number)) for number, case in enumerate(cases)]
