"""The arithmetic keeps its bits for as long as it keeps its version."""

import functools
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_det import deterministic_mode
from lightning_det.kernels import ARITHMETIC_VERSION, launching
from lightning_det.ledger.environment import ARITHMETIC, changes
from tests.kernels.digests import digests

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def environment():
    libraries = {name: version(name).partition("+")[0] for name in ("torch", "torchvision", "triton")}
    return libraries | {"capability": list(torch.cuda.get_device_capability())}


def test_the_digests_are_those_of_this_version():
    assert GOLDEN["version"] == ARITHMETIC_VERSION


@pytest.mark.gpu
def test_golden_digests():
    pytest.importorskip("torchvision")
    if environment() != GOLDEN["environment"]:
        pytest.skip(f"the digests are those of {GOLDEN['environment']}")
    assert digests() == GOLDEN["digests"]


@pytest.mark.gpu
def test_another_process_gives_the_same_bits_whatever_triton_fuses_by_default():
    pytest.importorskip("torchvision")
    command = [sys.executable, "-m", "tests.kernels.digests"]
    variables = os.environ | {"TRITON_DEFAULT_FP_FUSION": "0"}
    printed = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, check=True)
    assert json.loads(printed.stdout) == digests()


@pytest.mark.gpu
def test_without_triton_it_warns_once_and_takes_other_routes_that_repeat(monkeypatch, recwarn):
    pytest.importorskip("torchvision")
    usual = digests()
    monkeypatch.setattr(launching, "_probe", functools.cache(launching._probe.__wrapped__))
    monkeypatch.setitem(sys.modules, "lightning_det.kernels.probe_triton", None)
    assert digests() == digests() != usual
    assert sum("round differently" in str(warning.message) for warning in recwarn) == 1


def finds_triton_when_compiled_code_asks_first(monkeypatch):
    monkeypatch.setattr(launching, "_probe", functools.cache(launching._probe.__wrapped__))
    torch.compiler.reset()
    tokens = torch.randn(2, 2, 300, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with deterministic_mode():
        torch.compile(F.scaled_dot_product_attention, backend="aot_eager")(tokens, tokens, tokens)
    assert launching._probe.cache_info().misses == 1
    return launching.has_triton(tokens.device)


@pytest.mark.gpu
def test_triton_is_found_when_the_first_attention_is_compiled(monkeypatch):
    assert finds_triton_when_compiled_code_asks_first(monkeypatch)


@pytest.mark.gpu
def test_a_probe_among_the_compilers_fake_tensors_would_not_find_it(monkeypatch):
    monkeypatch.setattr(launching, "_disable_current_modes", nullcontext)
    with pytest.warns(UserWarning, match="round differently"):
        assert not finds_triton_when_compiled_code_asks_first(monkeypatch)


@pytest.mark.parametrize(
    ("version", "run", "changed"),
    [
        (1, {"world size": 2}, False),
        (1, {"world size": 3}, True),
        (2, {"world size": 3}, False),
        (2, {"CUDA": "13.0", "kernels": True}, True),
        (2, {"CUDA": "13.0", "kernels": False}, False),
        (ARITHMETIC_VERSION + 1, {}, True),
    ],
)
def test_another_version_is_a_change_only_for_the_runs_that_it_bears_on(version, run, changed):
    found = changes(run | {ARITHMETIC: version}, run | {ARITHMETIC: ARITHMETIC_VERSION})
    assert found == ([f"{ARITHMETIC} was {version} and is {ARITHMETIC_VERSION}"] if changed else [])


def test_compiled_code_is_cached_under_the_version():
    with deterministic_mode():
        assert f"arithmetic{ARITHMETIC_VERSION}" in torch.compiler.config.cache_key_tag
    assert not torch.compiler.config.cache_key_tag
