"""What only a GPU shows: contention, the round trips, the compiler, CUDA graphs and device-side index checks."""

import gc
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from lightning_det import deterministic_mode
from lightning_det.kernels import separable
from tests.kernels.cases import Source, evaluate
from tests.kernels.test_operators import assert_agree, reference

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*(beta|[Ss]parse invariant)")]


def rough(s, *shape):
    """Numbers whose sums do round."""
    return s.track(s.constant(*shape) / 3.3)


def adjacency(s):
    return torch.sparse_coo_tensor(s.index(1000, 2, 400_000), s.constant(400_000) / 3.3, (1000, 1000)).coalesce()


CONTENDED = {
    "index_add": lambda s: rough(s, 50, 32).index_add(0, s.index(50, 100_000), rough(s, 100_000, 32)),
    "bincount": lambda s: s.index(5, 200_000).bincount(s.constant(200_000) / 3.3),
    "bicubic": lambda s: F.interpolate(rough(s, 4, 8, 10, 10), 130, mode="bicubic"),
    "cudnn grid_sample": lambda s: F.grid_sample(
        rough(s, 4, 8, 9, 9), s.constant(4, 99, 99, 2) / 2.1, align_corners=True
    ),
    "coo product": lambda s: adjacency(s) @ rough(s, 1000, 64),
    "csr product": lambda s: adjacency(s).to_sparse_csr() @ rough(s, 1000, 64),
    "logcumsumexp": lambda s: (s.constant(3_000_000) / 3.3).logcumsumexp(0),
    "cumprod": lambda s: (s.constant(3_000_000) / 3300 + 1).cumprod(0),
}


def repeats(case, times):
    first, *others = (evaluate(case, Source("cuda", torch.float32)) for _ in range(times))
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("name", CONTENDED)
def test_repeats_where_pytorch_varies(name):
    assert not repeats(CONTENDED[name], 12)
    with deterministic_mode():
        assert repeats(CONTENDED[name], 12)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_ctc(reduction, as_tensors):
    def case(s):
        # The last target cannot be aligned.
        lengths = [torch.tensor(n, device=s.device) if as_tensors else n for n in ((30, 21, 9, 2), (7, 4, 0, 5))]
        scores, targets = s.leaf(30, 4, 6).log_softmax(2), s.index(5, 4, 9) + 1
        return F.ctc_loss(scores, targets, *lengths, reduction=reduction, zero_infinity=True)

    expected = reference(case, torch.float64)
    with deterministic_mode():
        assert_agree(evaluate(case, Source("cuda")), expected, torch.float64)
    with pytest.raises(RuntimeError, match="does not have a deterministic"), deterministic_mode(kernels=False):
        evaluate(case, Source("cuda"))


@pytest.mark.parametrize("name", ["deform_conv2d", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_torchvision(name):
    ops = pytest.importorskip("torchvision.ops")

    def case(s):
        image = s.leaf(2, 4, 9, 9)
        if name == "deform_conv2d":
            offset, weight = s.track(s.constant(2, 18, 7, 7) + 1 / 64), s.leaf(3, 4, 3, 3)
            return ops.deform_conv2d(image, offset, weight, s.leaf(3), mask=s.leaf(2, 9, 7, 7))
        boxes = torch.tensor([[0, 1, 1, 7, 5], [0, 0, 2, 6, 8], [1, 2, 2, 8, 8]], device=s.device, dtype=s.dtype)
        if name == "roi_align":
            # torchvision's function of this name takes a compiled decomposition in deterministic mode.
            return torch.ops.torchvision.roi_align(image, boxes, 1.0, 2, 2, -1, False)
        return getattr(ops, name)(image, boxes, 2)

    expected = reference(case, torch.float64)
    with deterministic_mode():
        assert_agree(evaluate(case, Source("cuda")), expected, torch.float64)
        assert_agree(evaluate(case, Source("cpu")), expected, torch.float64)
        assert_agree(evaluate(case, Source("cuda", torch.float16)), expected, torch.float16)
    with pytest.raises(RuntimeError, match="does not have a deterministic"), deterministic_mode(kernels=False):
        evaluate(case, Source("cuda"))


def test_torchvision_may_be_imported_afterwards():
    pytest.importorskip("torchvision")
    # Lightning may import torchvision, so the package's own __init__ is skipped.
    program = """
import importlib.util, sys, torch
sys.modules["lightning_det"] = importlib.util.module_from_spec(importlib.util.find_spec("lightning_det"))
from lightning_det.mode import Mode
Mode().apply()
assert "torchvision" not in sys.modules
from torchvision.ops import deform_conv2d
x = torch.ones(1, 1, 3, 3, device="cuda", requires_grad=True)
deform_conv2d(x, x.new_zeros(1, 2, 3, 3), x.new_ones(1, 1, 1, 1)).sum().backward()
print(x.grad.sum().item())
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "9.0\n"


ADDED = "index_add_(0, index, index.float())"
SCALED = "index_add_(0, index, index.float(), alpha=2)"
BY_LINES = "view(2, -1).scatter_add_(1, index.view(2, -1), index.float().view(2, -1))"
WRITTEN = "scatter_(0, index, index.float())"


@pytest.mark.parametrize(
    ("rows", "terms", "bad", "call"),
    [
        *(pytest.param(4, 9000, bad, ADDED, id=f"small {bad}") for bad in (4, -1, 1 << 32)),
        *(pytest.param(4, 9000, bad, SCALED, id=f"ranked {bad}") for bad in (4, -1, 1 << 32)),
        *(pytest.param(4, 90_000, bad, ADDED, id=f"in blocks {bad}") for bad in (4, -1, 1 << 32)),
        *(pytest.param(8, 600, bad, BY_LINES, id=f"by lines {bad}") for bad in (4, -1, 1 << 32)),
        *(pytest.param(4, 9, bad, WRITTEN, id=f"written {bad}") for bad in (4, -1)),
        pytest.param(300_000, 90_000, 1 << 32, ADDED, id="sorted"),
        pytest.param(1 << 22, 2, -1, ADDED, id="left to PyTorch"),
    ],
)
def test_bad_indices_raise(rows, terms, bad, call):
    """Each way of grouping has its own check. A failed one ends the process's CUDA context."""
    program = f"""
import torch
from lightning_det import deterministic_mode
with deterministic_mode():
    index = torch.zeros({terms}, dtype=torch.long, device="cuda")
    for last in (3, {bad}):
        index[-1] = last
        torch.zeros({rows}, device="cuda").{call}.cpu()
        print("accepted", last, flush=True)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert finished.stdout == "accepted 3\n", finished.stderr
    assert "device-side assert" in finished.stderr


def segment(image, target):
    features = F.pad(image, (5, 5, 5, 5), "reflect")
    pooled = [F.adaptive_avg_pool2d(features, 6), F.adaptive_max_pool2d(features, 6)]
    logits = F.interpolate(pooled[0], 24, mode="bicubic") + F.interpolate(pooled[1], 24, mode="bilinear")
    return F.cross_entropy(logits + F.interpolate(features, 24, mode="bilinear", antialias=True), target)


def others(volume, grid, index):
    pooled = F.avg_pool3d(F.max_pool3d(volume, 3, 1), 3, 2, 1)
    sampled = F.grid_sample(pooled, grid, align_corners=False).flatten()
    unpooled = F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2, output_size=(9, 9, 9))
    sampled = sampled + unpooled.mean() + volume.detach().histc(4, -9, 9)[1] / volume.numel()
    return sampled.new_zeros(7).scatter_add(0, index, sampled).square().sum() + sampled.median(0).values


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("model", ["segment", "others"])
def test_compiled_models(model, layout):
    def case(wrap):
        if model == "segment":
            return lambda s: wrap(segment)(s.leaf(2, 4, 17, 17), s.index(4, 2, 24, 24).contiguous())
        return lambda s: wrap(others)(s.leaf(2, 4, 9, 9, 9), s.constant(2, 5, 5, 5, 3) / 2.1, s.index(7, 1000))

    torch.compiler.reset()
    expected = reference(case(lambda function: function), torch.float32)
    with deterministic_mode():
        first, second = (evaluate(case(torch.compile), Source("cuda", torch.float32, layout)) for _ in range(2))
    assert_agree(first, expected, torch.float32)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("kernels", [True, False])
def test_unaligned_products_are_padded_when_compiled(kernels):
    from torch._inductor.utils import run_and_get_code

    left, right = (Source("cuda", torch.bfloat16).constant(*shape) for shape in [(16, 8), (8, 13)])
    torch.compiler.reset()
    with deterministic_mode(kernels=kernels):
        product, [code] = run_and_get_code(torch.compile(torch.mm), left, right)
    torch.testing.assert_close(product, left @ right)
    assert ("(8, 16)" in code) == kernels


def test_compiled_dropout_is_portable():
    def masks(device):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: F.dropout(F.dropout(x)))
        torch.manual_seed(0)
        return [compiled(torch.ones(1000, device=device)).cpu() for _ in range(2)]

    with deterministic_mode(portable_dropout=True):
        on_cpu, on_gpu = masks("cpu"), masks("cuda")
    assert torch.equal(torch.stack(on_cpu), torch.stack(on_gpu))
    assert not torch.equal(*on_gpu)
    assert 150 < on_gpu[0].count_nonzero() < 350


def test_the_usual_kernels_never_wait_and_can_be_captured():
    source = Source("cuda", torch.float32)
    image, target, index = source.leaf(2, 4, 17, 17), source.index(4, 2, 24, 24), source.index(2, 9000)

    def step():
        loss = segment(image, target) + image.index_select(0, index).square().mean()
        return torch.autograd.grad(loss, image)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with deterministic_mode(), torch.cuda.stream(stream):
        before = step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        image.detach().mul_(2)
        graph.replay()
        assert torch.equal(captured, step())
        assert not torch.equal(captured, before)


def test_only_the_default_stream_keeps_tables_on_the_device():
    def bytes_kept(stream, size):
        with deterministic_mode(), torch.cuda.stream(stream):
            line = torch.ones(1, 1, size, device="cuda", requires_grad=True)
            before = torch.cuda.memory_allocated()
            assert torch.autograd.grad(F.pad(line, (2, 2), "reflect").sum(), line)[0].sum() == size + 4
        return torch.cuda.memory_allocated() - before

    separable._kept.cache_clear()
    gc.collect()
    assert bytes_kept(torch.cuda.Stream(), 30) == 0
    assert bytes_kept(torch.cuda.default_stream(), 30) > 0
    assert bytes_kept(torch.cuda.default_stream(), 30) == 0


@pytest.mark.parametrize("kernels", [True, False])
def test_resizing_and_padding_skip_their_decompositions(kernels):
    image = torch.ones(1, 1, 2, 2, device="cuda", requires_grad=True)
    with deterministic_mode(kernels=kernels):
        assert F.interpolate(image, 4, mode="bilinear").grad_fn.name().startswith("UpsampleBilinear") == kernels
        assert F.pad(image, (1, 1, 1, 1), "replicate").grad_fn.name().startswith("ReplicationPad") == kernels


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    rows = (1 << 21) + 512
    source = torch.zeros(rows, 1024, dtype=torch.bfloat16, device="cuda")
    source[-2:] = 1
    with deterministic_mode():
        result = source.new_zeros(2, 1024).index_add_(0, torch.arange(rows, device="cuda") % 2, source)
    assert result.unique().tolist() == [1]
