"""`scatter_` of short lines and overlapping max pooling take one launch, and give the bits of the routes that sort."""

import sys
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from lightning_det import deterministic_mode
from lightning_det.kernels import launching

pytestmark = pytest.mark.gpu

# The shapes of the target and of the index, and the indexed dimension.
WRITES = {
    "one value a line": ((12, 7, 50, 20), (12, 7, 50, 1), -1),
    "many equal indices": ((300, 5), (300, 256), 1),
    "a vector": ((9,), (40,), 0),
    "the first dimension": ((6, 5, 70), (30, 5, 70), 0),
    "part of the target": ((4, 5, 6, 7), (3, 9, 2, 7), 1),
}
# The kernel, the stride, the padding, the dilation, and whether the last window may overhang.
WINDOWS = [(3, 2, 1), (3, 1, 1), (2, 2, 0, 2), ((2, 3, 4), (3, 1, 2), (1, 0, 2), 1, True), (3, 2, 1, (1, 2, 3), True)]


def numbers(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) * 20).to("cuda", dtype)


def operands(name, dtype=torch.float32):
    """The source is larger than the index, and neither is contiguous."""
    shape, index_shape, dim = WRITES[name]
    index = torch.randint(shape[dim], (*index_shape, 2), generator=torch.Generator().manual_seed(0)).cuda()[..., 0]
    source = numbers(*(size + 1 for size in index_shape), 3, dtype=dtype)[..., 1]
    return numbers(*shape, dtype=dtype), dim, index, source


def pooling_gradient(window, volume):
    volume = volume.detach().requires_grad_()
    pooled = F.max_pool3d(volume, *window)
    return torch.autograd.grad(pooled, volume, numbers(*pooled.shape, dtype=volume.dtype))[0]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in WRITES), *(("a vector", dtype) for dtype in (torch.bfloat16, torch.bool))],
    ids=str,
)
def test_the_last_value_of_an_index_wins_as_in_pytorch(name, dtype, launches):
    target, dim, index, source = operands(name, dtype)
    with deterministic_mode(kernels=False):
        expected = target.scatter(dim, index, source)
    with deterministic_mode():
        assert torch.equal(target.scatter(dim, index, source), expected)
        assert torch.equal(torch.stack([target, target], -1)[..., 0].scatter_(dim, index, source), expected)
    assert launches == ["writes_triton"] * 2


def test_another_order_writes_other_values():
    target, dim, index, source = operands("a vector")
    with deterministic_mode():
        assert not torch.equal(
            target.scatter(dim, index.flip(0), source[:-1].flip(0)), target.scatter(dim, index, source)
        )


def test_a_long_line_is_left_to_pytorch(launches):
    values = numbers(2, 300).requires_grad_()
    with deterministic_mode():
        values.sort().values.sum().backward()
    assert values.grad.unique().tolist() == [1]
    assert not launches


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_gathered_windows_give_the_bits_of_the_segment_sum(window, dtype, launches, monkeypatch):
    volume = numbers(2, 3, 9, 12, 13, dtype=dtype)
    volume[0, 0] = -torch.inf
    with deterministic_mode(fill_uninitialized_memory=True):
        found = pooling_gradient(window, volume)
        assert launches == ["max_pooling_triton"]
        monkeypatch.setattr(launching, "_triton_failed", True)
        assert torch.equal(found, pooling_gradient(window, volume))


@pytest.mark.parametrize("module", ["writes_triton", "max_pooling_triton"])
def test_without_triton_the_bits_are_the_same(module, monkeypatch):
    calls = {
        "writes_triton": partial(torch.scatter, *operands("many equal indices")),
        "max_pooling_triton": partial(pooling_gradient, WINDOWS[0], numbers(2, 3, 9, 12, 13)),
    }
    monkeypatch.setattr(launching, "_triton_failed", False)
    with deterministic_mode():
        expected = calls[module]()
        monkeypatch.setitem(sys.modules, f"lightning_det.kernels.{module}", None)
        with pytest.warns(match="install Triton"):
            assert torch.equal(calls[module](), expected)
