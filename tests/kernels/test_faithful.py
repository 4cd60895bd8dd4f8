"""Every replaced operator behaves as PyTorch's: on the package's cases, on PyTorch's samples, and at real sizes."""

import gc
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_det import deterministic_mode
from lightning_det.kernels import scratch
from lightning_det.kernels.launcher import Launcher
from tests.kernels import faithful
from tests.kernels.cases import CASES, Source
from tests.kernels.faithful import Call
from tests.kernels.large_calls import CALLS, SORTED_WHOLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

FUNCTIONAL = [
    *(
        f"{name}{spatial}d"
        for name in ("adaptive_avg_pool", "adaptive_max_pool", "max_unpool")
        for spatial in (1, 2, 3)
    ),
    *("avg_pool3d", "max_pool3d", "fractional_max_pool2d", "fractional_max_pool3d", "interpolate", "pad"),
    *("grid_sample", "nll_loss", "cross_entropy", "ctc_loss", "embedding_bag", "scaled_dot_product_attention"),
]
OPINFOS = [
    *("scatter", "scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_select", "gather", "take", "put"),
    *("histc", "bincount", "median", "nanmedian", "cumprod", "logcumsumexp", "_upsample_bilinear2d_aa"),
    *(f"nn.functional.{name}" for name in FUNCTIONAL),
]
# The calls that are taken of each family and each OpInfo. The kernels are for a GPU, and the CPU has little time.
TAKEN = {"cpu": 2, "cuda": 24}
SHARED_MEMORY_OF_ANY_CARD = 48 << 10


class Given(Source):
    """Makes a case a function of its leaves."""

    def __init__(self, like, layout, leaves):
        super().__init__(like.device, like.dtype, layout)
        self.given = iter(leaves)

    def track(self, tensor):
        return next(self.given)


def call_of_case(case, device, layout):
    source = Source(device, torch.float32, layout)
    case(source)
    leaves = [leaf.detach().requires_grad_() for leaf in source.leaves]
    return Call(lambda like, *given: case(Given(like, layout, given)), [torch.empty(0, device=device), *leaves])


@cache
def op_db():
    # The import would forbid setting cuDNN's flags from then on.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def call_of_sample(op, sample):
    values, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, value in enumerate(values) if isinstance(value, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(*each) for each in enumerate(values)], structure)
        return op(first, *args, **kwargs)

    return Call(function, [values[place].detach().requires_grad_(values[place].requires_grad) for place in places])


def is_random(sample):
    """Dropout draws other masks, and `max_norm` changes the input."""
    return sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm")


def some(items, device):
    return islice(items, 0, None, -(-len(items) // TAKEN[device]) or 1)


def faults_of(call, serving):
    """Each property that does not hold."""
    uses = faithful.USES if call.leaves else [faithful.first_derivative]
    checks = {use.__name__: partial(faithful.assert_same_results, use=use) for use in uses}
    checks["magnitudes"] = faithful.assert_errors_stay_local
    # On the CPU, PyTorch's kernels have other strides than those for which ours stand in.
    if call.inputs[0].is_cuda:
        checks["strides"] = faithful.assert_same_strides
    faults = []
    for name, check in checks.items():
        try:
            check(call, serving)
        except AssertionError as fault:
            faults.append(f"{name}: {fault}" + (f", but we raise {fault.__cause__!r}" if fault.__cause__ else ""))
    return faults


def assert_faithful(calls, serving):
    faults = [f"{label}, {fault}" for label, call in calls for fault in faults_of(call, serving)]
    assert not faults, "\n".join(faults)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fits_any_card(monkeypatch):
    """Attention, the small sum and the sort in blocks are not launched this way. `test_cards.py` has them."""
    launchers = set()
    launch = Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda self, *args: launchers.add(self) or launch(self, *args))
    yield
    needs = [version.compiled.metadata.shared for launcher in launchers for version in launcher._versions.values()]
    assert max(needs, default=0) <= SHARED_MEMORY_OF_ANY_CARD


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in parts"])
def test_cases(family, in_parts, device, replaced, monkeypatch):
    if in_parts:
        monkeypatch.setattr(scratch, "FLOOR", 4000)
    layouts = ["strided", "channels_last", "contiguous"] if in_parts else ["contiguous", "channels_last", "strided"]
    calls = [
        (f"case {number}, {layouts[turn % 3]}", call_of_case(case, device, layouts[turn % 3]))
        for turn, (number, case) in enumerate(some(list(enumerate(CASES[family])), device))
    ]
    assert_faithful(calls, replaced)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPINFOS)
def test_pytorchs_samples(name, device, replaced):
    ops = [op for op in op_db() if op.name == name]
    calls = []
    for op in ops:
        preferred = (torch.bfloat16,) if "attention" in name else (torch.float32, torch.int64)
        dtype = next((dtype for dtype in preferred if op.supports_dtype(dtype, device)), None)
        samples = op.sample_inputs(device, dtype, requires_grad=op.supports_autograd) if dtype else []
        samples = [sample for sample in samples if not is_random(sample)]
        calls += [(f"{op.full_name}({each.summary()})", call_of_sample(op, each)) for each in some(samples, device)]
    assert calls
    assert_faithful(calls, replaced)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPINFOS)
def test_pytorchs_bad_samples_are_refused(name, device, replaced):
    for op in (op for op in op_db() if op.name == name and op.error_inputs_func):
        for bad in op.error_inputs(device):
            # That limit is one of PyTorch's kernel for the median, and ours has none.
            if "25 dimensions" in bad.error_regex:
                continue
            sample = bad.sample_input
            with replaced(), pytest.raises(bad.error_type):
                op(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.gpu
@pytest.mark.usefixtures("fits_any_card")
@pytest.mark.parametrize("name", CALLS)
def test_real_sizes(name):
    gc.collect()
    torch.cuda.empty_cache()
    assert_faithful([(name, CALLS[name]())], deterministic_mode)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_peak_memory(name, monkeypatch):
    # These calls are small beside a card, so the scratch that any call may take is made small too.
    monkeypatch.setattr(scratch, "FLOOR", 1 << 20)
    yardstick = partial(deterministic_mode, kernels=False) if name in SORTED_WHOLE else nullcontext
    call = CALLS[name]()
    faithful.assert_same_memory(call, deterministic_mode, yardstick)
    faithful.assert_same_results(call, deterministic_mode, faithful.first_derivative)


class OnceDifferentiable(torch.autograd.Function):
    """Twice its input. A second derivative passes it by, without a word."""

    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad.detach())


class CommonUnit(OnceDifferentiable):
    """It rounds each gradient in a unit taken from the largest."""

    backward = staticmethod(lambda ctx, grad: 2 * ((grad + grad.abs().max()) - grad.abs().max()))


def doubling(flawed, device):
    """A call that is `flawed` in the context that comes with it."""
    served = []

    @contextmanager
    def serving():
        served.append(flawed)
        try:
            yield
        finally:
            served.clear()

    x = torch.randn(300, 300, device=device, requires_grad=True)
    return Call(lambda x: flawed(x) if served else 2 * x, [x]), serving


@pytest.mark.parametrize(
    ("flawed", "fault"),
    [
        (lambda x: 2.0001 * x, "first_derivative: the error"),
        (OnceDifferentiable.apply, "second_derivative: the error"),
        (OnceDifferentiable.apply, "forward_mode: PyTorch runs"),
        (OnceDifferentiable.apply, "vmapped: PyTorch runs"),
        (CommonUnit.apply, "magnitudes: the error"),
    ],
)
def test_a_flawed_kernel_is_noticed(flawed, fault):
    assert not faults_of(*doubling(lambda x: x + x, "cpu"))
    assert any(found.startswith(fault) for found in faults_of(*doubling(flawed, "cpu")))


def test_other_strides_are_noticed():
    with pytest.raises(AssertionError, match="strides"):
        faithful.assert_same_strides(*doubling(lambda x: (2 * x).t().contiguous().t(), "cpu"))


@pytest.mark.gpu
def test_a_kernel_that_is_not_cut_into_parts_takes_too_much_memory(monkeypatch):
    monkeypatch.setattr(scratch, "FLOOR", 1 << 40)
    with pytest.raises(AssertionError, match="MiB"):
        faithful.assert_same_memory(CALLS["grid_sample"](), deterministic_mode, nullcontext)
