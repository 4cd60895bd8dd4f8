"""The programs in ``examples/pitfalls``. What stock PyTorch does in each is the control."""

import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parents[2] / "examples" / "pitfalls"


@pytest.fixture
def findings(monkeypatch, capsys):
    """Runs a program, and returns what it printed under each title."""
    monkeypatch.syspath_prepend(FOLDER)

    def run(name):
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    yield run
    logging.disable(logging.NOTSET)


@pytest.mark.gpu
def test_dropout_across_devices(findings):
    stock, portable = findings("dropout_across_devices").values()
    assert stock.startswith("other masks, other host generator")
    assert portable.startswith("equal masks, equal host generator")
    assert _gap(portable) < 1e-5 < 1e-3 < _gap(stock)


def _gap(finding):
    return 0 if finding.endswith("equal weights") else float(finding.split()[-1])


@pytest.mark.gpu
def test_lstm_dropout(findings):
    found = findings("lstm_dropout")
    assert found.pop("Saved generators, a resumed run").startswith("weights differ")
    assert list(found.values()) == ["equal weights"] * 3


@pytest.mark.gpu
def test_embedding_max_norm(findings):
    stock, ours = findings("embedding_max_norm").values()
    for finding in (stock, ours):
        assert finding.startswith("equal weights, norms from 1.00000 to 1.00000")
        assert float(re.search(r"(\S+) in the unused row", finding)[1]) > 5


@pytest.mark.gpu
def test_graph_readout(findings):
    found = findings("graph_readout")
    assert found["Trainer()"].startswith("weights differ")
    assert found["Trainer(deterministic=True)"].startswith("equal weights")
    assert found["Deterministic()"].startswith("equal weights")


@pytest.mark.parametrize("name", ["dropout_across_devices", "lstm_dropout", "embedding_max_norm", "graph_readout"])
def test_without_a_gpu_they_say_so(name, findings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="with a CUDA device"):
        findings(name)
