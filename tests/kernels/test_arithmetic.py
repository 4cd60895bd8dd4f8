"""Each version of the arithmetic keeps its bits."""

import functools
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from lightning_det import deterministic_mode
from lightning_det.kernels import launching, select_arithmetic
from tests.kernels.digests import digests

# Those of version 1 were printed by commit 1c8d1d6.
GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def environment():
    libraries = {name: version(name).partition("+")[0] for name in ("torch", "torchvision", "triton")}
    return libraries | {"capability": list(torch.cuda.get_device_capability())}


@pytest.mark.gpu
@pytest.mark.parametrize("arithmetic", [1, 2])
def test_golden_digests(arithmetic):
    pytest.importorskip("torchvision")
    if environment() != GOLDEN["environment"]:
        pytest.skip(f"the digests are those of {GOLDEN['environment']}")
    select_arithmetic(arithmetic)
    found = digests()
    assert found == GOLDEN[str(arithmetic)] != GOLDEN[str(3 - arithmetic)]


@pytest.mark.gpu
def test_another_process_gives_the_same_bits():
    pytest.importorskip("torchvision")
    command = [sys.executable, "-m", "tests.kernels.digests"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    assert json.loads(printed) == digests()
    select_arithmetic(1)
    assert json.loads(printed) != digests()


@pytest.mark.gpu
def test_without_triton_it_warns_once_and_takes_the_older_routes(monkeypatch, recwarn):
    pytest.importorskip("torchvision")
    select_arithmetic(1)
    older = digests()
    select_arithmetic(2)
    monkeypatch.setattr(launching, "_has_triton", functools.cache(launching._has_triton.__wrapped__))
    monkeypatch.setitem(sys.modules, "lightning_det.kernels.probe_triton", None)
    assert digests() == older
    assert sum("round differently" in str(warning.message) for warning in recwarn) == 1


def test_compiled_code_is_dropped_only_when_the_version_changes():
    graphs, tags = [], []
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    with deterministic_mode():
        for arithmetic, compilations in [(2, 1), (2, 1), (1, 2), (1, 2), (2, 3)]:
            select_arithmetic(arithmetic)
            compiled(torch.ones(1))
            assert len(graphs) == compilations
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags[0] == tags[4] != tags[2]
    assert not torch.compiler.config.cache_key_tag
