"""Products on several streams, and RNNs, repeat although the set-up does not export `CUBLAS_WORKSPACE_CONFIG`."""

import os

import pytest
import torch

from lightning_det import deterministic_mode, fingerprint

pytestmark = pytest.mark.gpu
REPEATS = 30


def outcomes(compute):
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    return {fingerprint(compute()) for _ in range(REPEATS)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_products_repeat_on_many_streams(dtype):
    """So few results and so many terms that cuBLAS splits each sum, and needs a workspace for the parts."""
    left = torch.randn(96, 200_000, device="cuda", dtype=dtype)
    right = torch.randn(200_000, 96, device="cuda", dtype=dtype)
    streams = [torch.cuda.Stream() for _ in range(12)]

    def compute():
        torch.cuda.synchronize()
        products = []
        for stream in streams:
            with torch.cuda.stream(stream):
                products.append(left @ right)
        torch.cuda.synchronize()
        return products

    with deterministic_mode():
        assert len(outcomes(compute)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_deep_rnns_repeat(kind, bidirectional, dtype):
    rnn = kind(512, 1024, num_layers=4, bidirectional=bidirectional, device="cuda", dtype=dtype)
    inputs = torch.randn(50, 32, 512, device="cuda", dtype=dtype)

    def compute():
        output, _ = rnn(inputs)
        return output, *torch.autograd.grad(output.float().square().sum(), list(rnn.parameters()))

    with deterministic_mode():
        assert len(outcomes(compute)) == 1


def test_an_atomic_sum_does_not_repeat():
    terms = torch.randn(1_000_000, device="cuda")
    index = torch.randint(10, terms.shape, device="cuda")
    assert len(outcomes(lambda: terms.new_zeros(10).index_add_(0, index, terms))) > 1
