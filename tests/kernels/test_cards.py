"""Kernels are compiled for cards that are not here, and must fit their shared memory. This needs no GPU."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from lightning_det.kernels import launcher, small_sums
from lightning_det.kernels.attention import operators, passes, tiles
from lightning_det.kernels.attention.layouts import CONTIGUOUS
from lightning_det.kernels.attention.tiles import Card, Tile, Tiles

pytestmark = pytest.mark.triton

# What a program may take, in KiB, by compute capability.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
TOKENS = 256


@pytest.fixture
def compiled(capability, monkeypatch):
    """Launches on CPU tensors are compiled for this capability and collected, in place of being run."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from lightning_det.kernels.attention import forward_triton, preparing_triton

    kernels = []

    def compile_only(launch, programs, tensors, *others):
        if launch._kernel is not forward_triton._sum_up:
            kernels.append(launch._kernel.warmup(*tensors, *others, grid=(programs,), **launch._options))

    # Triton keeps compiled kernels by device, so each capability is a device of its own.
    absent_card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(driver, "_active", absent_card)
    monkeypatch.setattr(launcher.PreparedLaunch, "__call__", compile_only)
    for module in (preparing_triton, passes):
        monkeypatch.setattr(module, "card_of", lambda device: card(capability))
    for remembering in (passes.plan_forward, passes.plan_backward):
        monkeypatch.setattr(remembering, "results", {})
    monkeypatch.setattr(passes, "call_on", lambda device, function, *arguments: function(*arguments))
    return kernels


def card(capability):
    return tiles._CARDS[capability // 10]


def kernel_module(name):
    return import_module(f"lightning_det.kernels.{name}")


def attend(dtype, width, mask_dtype, batch):
    """With a mask and dropout, and with the mask's gradient if it can have one, which take the most."""
    inputs = [torch.empty(batch, 1, TOKENS, width, dtype=dtype, requires_grad=True) for _ in range(3)]
    mask = torch.empty(TOKENS, TOKENS, dtype=mask_dtype, requires_grad=mask_dtype.is_floating_point)[None, None]
    seeds = torch.empty(batch, 1, 2 * TOKENS, dtype=torch.int32)
    output = operators.Attention.apply(*inputs, mask, seeds, (0.1, False, 1.0, CONTIGUOUS))
    output.backward(output.detach())


def most_shared_memory(kernels):
    return max(kernel.metadata.shared for kernel in kernels) / 1024


def attention_cases():
    """The heaviest call for each row of tiles. Hopper reads a short call by pointers, and a long one by copying."""
    for capability in SHARED_MEMORY:
        batches = (1, 512) if card(capability) is Card.HOPPER else (1,)
        for dtype in (torch.bfloat16, torch.float32):
            widths = {64, 128, *tiles.TILES[card(capability), dtype.itemsize]}
            for width in sorted(widths):
                for batch in batches:
                    yield capability, dtype, width, dtype, batch
                    if dtype == torch.bfloat16:  # Only these tiles have more stages for a boolean mask.
                        yield capability, dtype, width, torch.bool, batch


@pytest.mark.parametrize(("capability", "dtype", "width", "mask_dtype", "batch"), list(attention_cases()), ids=str)
def test_attention_fits(capability, dtype, width, mask_dtype, batch, compiled):
    attend(dtype, width, mask_dtype, batch)
    assert {kernel.name for kernel in compiled} == {"_attend", "_for_queries", "_for_keys"}
    assert most_shared_memory(compiled) <= SHARED_MEMORY[capability]
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert "mma." in kernel.asm["ptx"]


@pytest.mark.parametrize("capability", [90])
@pytest.mark.parametrize("batch", [1, 512])
def test_wide_keys_with_narrower_values_fit(capability, batch, compiled):
    inputs = [torch.empty(batch, 1, TOKENS, width).bfloat16().requires_grad_() for width in (256, 256, 128)]
    output = operators.Attention.apply(*inputs, None, None, (0.0, True, 1.0, CONTIGUOUS))
    output.backward(output.detach())
    assert most_shared_memory(compiled) <= SHARED_MEMORY[capability]


@pytest.mark.parametrize("capability", [86])
def test_larger_tiles_do_not_fit(capability, compiled, monkeypatch):
    monkeypatch.setitem(tiles.TILES[Card.COMMON, 2], 128, Tiles(*[Tile(128, 64, 8, 3)] * 3))
    attend(torch.bfloat16, 128, torch.bool, 1)
    assert most_shared_memory(compiled) > SHARED_MEMORY[capability]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_small_sum_fits_any_card(capability, compiled):
    target = torch.empty(4096, 128, dtype=torch.float64)
    index = torch.empty(4096, dtype=torch.int64)
    call = small_sums._from_layouts(target.shape, 0, index.shape, index.stride(), target.shape, target.stride(), False)
    kernel_module("small_sums_triton").launch(target, index, target, call)
    assert most_shared_memory(compiled) <= 48


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_sort_in_blocks_fits_any_card(capability, compiled):
    index = torch.empty(1 << 20, dtype=torch.int64)
    kernel_module("grouping_triton").launch(index, index, index, 100)
    assert most_shared_memory(compiled) <= 48
