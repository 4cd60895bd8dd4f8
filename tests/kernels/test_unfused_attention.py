"""Attention for wide heads in float32, however it is cut into blocks."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lightning_det.kernels import scratch
from lightning_det.kernels.attention import unfused
from lightning_det.kernels.attention.layouts import TOKENS_BEFORE_HEADS
from lightning_det.kernels.attention.operators import Attention
from tests.kernels.accuracy import Draws, errors, results
from tests.kernels.test_attention import added, bias, broadcast, call, causal_and_padded, split_off

pytestmark = pytest.mark.gpu


def causal_or_late(draws, queries, keys):
    """Some queries see only the first keys, and the others only the last."""
    shown = torch.ones(queries, keys, dtype=torch.bool, device=draws.device).tril()
    shown[::2] = shown[::2].flip(1)
    return shown


CASES = {
    "plain": {"value_width": 24, "arrange": split_off},
    "causal": {"is_causal": True},
    "causal, more keys": {"keys": 90, "is_causal": True},
    "causal, more queries": {"keys": 20, "is_causal": True},
    "rows of several steps": {"keys": 2100, "mask": causal_or_late},
    "causal and padded": {"mask": causal_and_padded},
    "added mask": {"mask": added},
    "bias": {"keys": 45, "mask": bias},
    "rows that see no key": {"mask": broadcast(2, 1, 50, 1, boolean=True)},
    "one head for all": {"arrange": lambda x: x[:, :1].expand_as(x)},
}


def ours(query, key, value, mask, is_causal=False, **_):
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    return Attention.apply(query, key, value, mask, None, (0.0, is_causal, key.size(3) ** -0.5, TOKENS_BEFORE_HEADS))


def largest_error(options):
    with sdpa_kernel(SDPBackend.MATH):
        exact = results(call(50, width=136, **options), Draws(torch.float32, torch.float64))
    found = results(call(50, width=136, attend=ours, **options), Draws(torch.float32))
    return torch.tensor(errors(found, exact)).max()


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(unfused, "_QUERIES", 16)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("floor", [1, scratch.FLOOR], ids=["head by head", "all heads at once"])
def test_it_agrees_with_float64(name, floor, monkeypatch):
    monkeypatch.setattr(scratch, "FLOOR", floor)
    assert largest_error(CASES[name]) < 2e-6


def test_huge_scores_choose_one_key():
    draws = Draws(torch.float32)
    query, key, value = (draws.normal(2, 2, 50, 136, times=times) for times in (1e15, 1e5, 1))
    exact = scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert max(errors([ours(query, key, value, None)], [exact])) < 2e-6


def test_a_key_that_is_left_out_is_noticed(monkeypatch):
    blocks = unfused._blocks

    def without_the_last(*arguments):
        return (block._replace(seen=slice(49)) for block in blocks(*arguments))

    monkeypatch.setattr(unfused, "_blocks", without_the_last)
    assert largest_error({}) > 0.01
