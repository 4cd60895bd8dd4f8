"""A broken assumption is reported in plain words, and names a file that exists."""

import ast
from pathlib import Path

import pytest

from tests.layout.sources import nodes, trees
from tests.trainer.internals.assumptions import Journal, assumes, fit


def test_a_false_claim_fails_with_the_claim_and_the_file(tmp_path):
    @assumes("loops.py", "a fit begins at its end")
    def claim():
        fit(tmp_path, module := Journal())
        assert module.calls[0] == "on_train_end"

    message = r"In Lightning \S+ it is no longer true that a fit begins at its end\. \S+/loops\.py relies on that"
    with pytest.raises(pytest.fail.Exception, match=message):
        claim()


def test_the_named_files_exist():
    tests = [ast.parse(path.read_text()) for path in Path(__file__).parent.glob("test_*.py")]
    calls = [call for tree in tests for call in nodes(tree, ast.Call) if getattr(call.func, "id", None) == "assumes"]
    named = {f"trainer/internals/{call.args[0].value}" for call in calls}
    assert len(named) > 1 and named <= trees().keys()
