"""A pytest plugin that adds the callback to each fit in Lightning's own tests. See `make test-lightning`."""

import tempfile
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_det import Deterministic, deterministic_mode
from lightning_det.trainer.listeners import before_checkpointers

EXPECTED_FAILURES = Path(__file__).with_name("expected_failures.txt")


def pytest_addoption(parser):
    parser.addoption("--expected-failures", type=Path, default=EXPECTED_FAILURES, help="patterns and reasons")
    parser.addoption("--stock", action="store_true", help="add no callback, to see what fails without it too")


def read_expected_failures(path):
    lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]
    reasons = {pattern: reason.strip() for pattern, _, reason in (line.partition(" ") for line in lines)}
    if unexplained := [pattern for pattern, reason in reasons.items() if not reason]:
        raise pytest.UsageError(f"{path} gives no reason for {', '.join(unexplained)}")
    return reasons


def pytest_collection_modifyitems(config, items):
    if config.option.stock:
        return
    for pattern, reason in read_expected_failures(config.option.expected_failures).items():
        glob = "*" + pattern.replace("[", "[[]")
        for item in items:
            if fnmatchcase(item.nodeid, glob) or fnmatchcase(item.nodeid.partition("[")[0], glob):
                item.add_marker(pytest.mark.xfail(reason=reason))


def with_the_callback(fit, ledger_dir):
    @wraps(fit)
    def fit_with_it(trainer, *arguments, **options):
        if not any(isinstance(callback, Deterministic) for callback in trainer.callbacks):
            trainer.callbacks.insert(before_checkpointers(trainer.callbacks), Deterministic(ledger_dir=ledger_dir))
        return fit(trainer, *arguments, **options)

    return fit_with_it


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Lightning's fixtures fail a test that leaves variables or files behind, so ours are gone before they look."""
    if item.config.option.stock:
        return (yield)
    with tempfile.TemporaryDirectory() as ledger_dir, deterministic_mode(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "fit", with_the_callback(Trainer.fit, ledger_dir))
        return (yield)
