"""Every replacement against PyTorch's own CPU kernel. On the CPU they are put in front of that kernel for the test."""

import pytest
import torch
from torch.nn import functional as F

from lightning_det.kernels import padding, separable
from tests.kernels.cases import CASES, FAMILIES, HALVES, Source, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|reduce argument|[Ss]parse invariant)")

TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}
# The CPU lacks the forward kernels, or computes coordinates in half precision.
NO_HALVES_ON_CPU = ("avg_pool3d", "bilinear_antialias", "bicubic_antialias", "grid_sample_2d", "grid_sample_3d")
SETTINGS = [
    (family, dtype, layout)
    for family, (_, dtypes) in FAMILIES.items()
    for dtype in dtypes
    for layout in (["contiguous", "channels_last", "strided"] if dtype == torch.float32 else ["contiguous"])
]


def reference(case, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype
    return evaluate(case, Source("cpu", wide))


def assert_agree(found, expected, dtype, label=""):
    assert len(found) == len(expected)
    for number, (got, want) in enumerate(zip(found, expected, strict=True)):
        inexact = want.is_floating_point() or want.is_complex()
        assert got.dtype == (dtype if inexact else want.dtype), label
        largest = float(want.abs().nan_to_num(0, 0, 0).max()) if inexact and want.numel() else 0
        torch.testing.assert_close(
            got.to(want.dtype),
            want,
            rtol=0,
            atol=TOLERANCES[dtype] * max(largest, 1) if inexact else 0,
            equal_nan=True,
            msg=lambda text, number=number: f"{label}, result {number}: {text}",
        )


@pytest.mark.parametrize(("family", "dtype", "layout"), SETTINGS, ids=str)
def test_agrees_with_pytorch(family, dtype, layout, device, replaced):
    if device == "cpu" and dtype in HALVES and family in NO_HALVES_ON_CPU:
        pytest.skip("no usable forward kernel on the CPU")
    expected = [reference(case, dtype) for case in CASES[family]]
    with replaced() as served:
        for number, (case, want) in enumerate(zip(CASES[family], expected, strict=True)):
            found = evaluate(case, Source(device, dtype, layout))
            assert_agree(found, want, dtype, f"case {number}")
            if device == "cuda":
                again = evaluate(case, Source(device, dtype, layout))
                torch.testing.assert_close(again, found, rtol=0, atol=0, equal_nan=True)
    assert served.total()


def test_a_wrong_replacement_is_noticed(device, replaced, monkeypatch):
    case = CASES["reflection_pad"][0]
    expected = reference(case, torch.float64)
    monkeypatch.setattr(padding, "_reflected", padding._replicated)
    with replaced(), pytest.raises(AssertionError, match="result 1"):
        assert_agree(evaluate(case, Source(device)), expected, torch.float64)


@pytest.mark.parametrize("family", ["adaptive_avg_pool", "avg_pool3d", "bicubic_antialias", "linear", "reflection_pad"])
def test_long_axes_build_their_tables_on_the_device(family, device, replaced, monkeypatch):
    monkeypatch.setattr(separable, "LONGEST_CACHED", 0)
    monkeypatch.setattr(separable, "_table", None)
    cases = CASES[family][:4]
    expected = [reference(case, torch.float64) for case in cases]
    with replaced():
        for case, want in zip(cases, expected, strict=True):
            assert_agree(evaluate(case, Source(device)), want, torch.float64)


@pytest.mark.parametrize(
    "family",
    [
        "adaptive_avg_pool",
        "adaptive_max_pool",
        "avg_pool3d",
        "bicubic",
        "reflection_pad",
        "nll_loss",
        "scatter_sum",
        "reads",
    ],
)
def test_double_backward(family, device, replaced):
    def second_order(source):
        output = CASES[family][0](source)
        grads = torch.autograd.grad(output.square().sum(), source.leaves, create_graph=True)
        return [grad.cpu() for grad in torch.autograd.grad(sum(g.square().sum() for g in grads), source.leaves)]

    expected = second_order(Source())
    with replaced() as served:
        assert_agree(second_order(Source(device)), expected, torch.float64)
    assert served.total()


@pytest.mark.parametrize("family", ["bicubic", "grid_sample_3d", "nll_loss", "scatter_mean", "scans", "counting"])
def test_autocast_does_not_reach_inside(family, device, replaced):
    with replaced():
        plain = evaluate(CASES[family][0], Source(device, torch.float32))
        with torch.autocast(device, torch.bfloat16):
            cast = evaluate(CASES[family][0], Source(device, torch.float32))
    torch.testing.assert_close(cast, plain, rtol=0, atol=0)


def test_an_infinite_gradient_stays_local(device, replaced):
    image = torch.zeros(1, 1, 8, 8, device=device, requires_grad=True)
    grad = torch.ones(1, 1, 4, 4, device=device)
    grad[..., 0, 0] = torch.inf
    with replaced():
        F.adaptive_avg_pool2d(image, 4).backward(grad)
    assert image.grad.isinf().sum() == 4
    assert image.grad.isfinite().sum() == 60


def test_unpooling_keeps_the_last_of_equal_indices(device, replaced):
    values = torch.tensor([[[3.0, 9.0, 1.0]]], device=device)
    with replaced():
        result = F.max_unpool1d(values, torch.tensor([[[2, 2, 2]]], device=device), 2)
    assert result.tolist() == [[[0, 0, 1, 0, 0, 0]]]


def test_samples_that_are_not_finite_add_no_gradient(device, replaced):
    image = torch.ones(1, 1, 3, 3, device=device, requires_grad=True)
    grid = torch.tensor([[[[0, 0], [torch.nan, 0], [0, torch.inf], [1e30, 0]]]], device=device)
    with replaced():
        F.grid_sample(image, grid, align_corners=False).sum().backward()
    assert image.grad.flatten().tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_batched_sparse_products(device, replaced):
    source = Source(device)
    dense, right, base = source.constant(2, 4, 5).abs() + 1, source.constant(2, 5, 3), source.constant(2, 4, 3)
    with replaced() as served:
        torch.testing.assert_close(torch.bmm(dense.to_sparse_csr(), right), dense @ right)
        torch.testing.assert_close(torch.baddbmm(base, dense.to_sparse_csr(), right, beta=2), 2 * base + dense @ right)
    assert served["bmm.out"] and served["baddbmm.out"]
