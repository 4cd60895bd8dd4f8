"""In-place and ``out=`` forms, result layouts, and bad input."""

from collections import defaultdict

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_det.kernels import registry, scatter
from tests.kernels.cases import CASES, Source, evaluate

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|reduce argument|[Ss]parse invariant)")

DENSE_FAMILIES = [family for family in CASES if family != "sparse_products"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = {entry.operator for entry in registry.REPLACEMENTS if not entry.layout}
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.name().removeprefix("aten::") in self.names and not func._schema.is_mutable:
            self.calls[func].append((func, args, kwargs or {}, result))
        return result


def recorded_calls(device, layout):
    """The first few calls that the cases make of each replaced operator, with their results."""
    with Recorder() as recorder:
        for family in DENSE_FAMILIES:
            for case in CASES[family][:16]:
                evaluate(case, Source(device, torch.float32, layout))
    return [call for calls in recorder.calls.values() for call in calls[:3]]


def test_out_overloads_give_the_same_results(device, replaced):
    with replaced() as served:
        for func, args, kwargs, result in recorded_calls(device, "contiguous"):
            overload = _out_overload(func)
            names = [argument.name for argument in overload._schema.arguments if argument.is_out]
            if any(value is None for value in tree_leaves(result)):
                continue
            outs = {name: value.new_empty(0) for name, value in zip(names, tree_leaves(result), strict=True)}
            with torch.no_grad():
                overload(*args, **kwargs, **outs)
            torch.testing.assert_close(list(outs.values()), tree_leaves(result), rtol=0, atol=0, equal_nan=True)
    assert sum(count > 0 for name, count in served.items() if name.endswith(("out", "output", "grad_input"))) > 20


def _out_overload(func):
    inputs = [(argument.name, str(argument.type)) for argument in func._schema.arguments]
    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        others = [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]
        if overload is not func and others == inputs:
            return overload
    raise LookupError(func)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_results_have_the_strides_that_the_compiler_expects(layout, device, replaced):
    with replaced():
        calls = recorded_calls(device, layout)
    assert len({func for func, *_ in calls}) > 25
    faults = set()
    for func, args, kwargs, result in calls:
        if func is torch.ops.aten.bincount.default:
            continue
        mode, plain = FakeTensorMode(), tree_map_only(torch.Tensor, torch.detach, args)
        with mode:
            promised = func(*tree_map_only(torch.Tensor, mode.from_tensor, plain), **kwargs)
        for real, fake in zip(tree_leaves(result), tree_leaves(promised), strict=True):
            if real is not None and real.numel() and _strides(real) != _strides(fake):
                faults.add(str(func))
    assert not faults


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def test_in_place_updates_only_the_view(device, replaced):
    index, source = torch.tensor([0, 0, 2], device=device), torch.ones(3, 2, device=device)
    buffer = torch.zeros(3, 4, device=device)
    view = buffer[:, ::2]
    with replaced() as served:
        assert view.index_add_(0, index, source) is view
    assert served["index_add_"] == 1
    assert buffer.tolist() == [[2, 0, 2, 0], [0, 0, 0, 0], [1, 0, 1, 0]]
    assert buffer._version == 1


def test_parts_of_one_buffer_may_meet(device, replaced):
    buffer = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device)
    with replaced():
        buffer[:, 0].scatter_reduce_(0, torch.tensor([1, 1], device=device), buffer[:, 1], "prod")
    assert buffer.tolist() == [[1, 2], [24, 4]]


def test_inference_mode(device, replaced):
    with replaced() as served, torch.inference_mode():
        result = torch.zeros(2, device=device).index_add_(
            0, torch.tensor([1, 1], device=device), torch.ones(2, device=device)
        )
    assert result.tolist() == [0, 2]
    assert served["index_add_"] == 1


def count_as_large(elements, monkeypatch):
    """No target that is really large belongs to a small sum."""
    monkeypatch.setattr(scatter, "LARGE_TARGET", elements)
    monkeypatch.setattr(scatter, "as_row_sum", lambda *arguments: None)


@pytest.mark.parametrize(
    ("shape", "terms", "ours"),
    [((100, 10), 3, 1), ((100, 11), 3, 0), ((100, 11), 4, 1), ((125, 1), 3, 1), ((126, 1), 3, 0)],
)
def test_a_large_target_that_gets_few_terms_stays_with_pytorch(shape, terms, ours, device, replaced, monkeypatch):
    count_as_large(1000, monkeypatch)
    index, source = torch.zeros(terms, dtype=torch.long, device=device), torch.ones(terms, shape[1], device=device)
    with replaced() as served:
        assert source.new_zeros(shape).index_add_(0, index, source)[:2, 0].tolist() == [terms, 0]
    assert served["index_add_"] == ours


BAD_CALLS = {
    "source too small": (lambda x, i: x.scatter_add(0, i.repeat(2), x), "Expected index"),
    "dtypes differ": (lambda x, i: x.scatter_add(0, i, x.double()), "dtype"),
    "float index": (lambda x, i: x.index_add(0, x, x), "dtype"),
    "no such dimension": (lambda x, i: x.index_add(1, i, x), "Dimension out of range"),
    "no such reduction": (lambda x, i: x.index_reduce(0, i, x, "sum"), "Expected reduce"),
    "target overlaps itself": (lambda x, i: x[:1].expand(4).scatter_add_(0, i, x.clone()), "single memory location"),
    "source is the target": (lambda x, i: x.index_add_(0, i, x), "single memory location"),
    "out dtype": (
        lambda x, i: torch.scatter_add(x, 0, i, x, out=x.double()),
        "expected an out tensor of torch.float32",
    ),
    "put count": (lambda x, i: x.put(i, x[:2]), "one value an index"),
    "put dtype": (lambda x, i: x.put(i.int(), x), "int64 index"),
    "put into nothing": (lambda x, i: x[:0].put(i, x), "empty tensor"),
    "unpool indices": (lambda x, i: F.max_unpool1d(x[None], i[None, :2], 2), "indices of shape"),
    "histc bins": (lambda x, i: x.histc(0), "bins must be > 0"),
    "histc range": (lambda x, i: (x / 0).histc(), "is not finite"),
    "histc order": (lambda x, i: x.histc(4, 2, 1), "max must be larger"),
    "bincount length": (lambda x, i: i.bincount(x[:2]), "same length"),
    "bincount negative": (lambda x, i: (i - 1).bincount(x), "non-negative"),
    "median of nothing": (lambda x, i: x[:0].median(0), "non-zero size"),
    "sparse shapes": (lambda x, i: x[None].to_sparse() @ x[None], "[Ee]xpected|shapes"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_arguments_are_named(name, device, replaced):
    call, message = BAD_CALLS[name]
    with replaced(), pytest.raises((RuntimeError, IndexError), match=message):
        call(torch.ones(4, device=device), torch.arange(4, device=device))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("declined", [False, True])
@pytest.mark.parametrize("bad", [4, -5, 256, 1 << 32])
def test_bad_indices_raise(bad, declined, replaced, monkeypatch):
    """On a GPU they end the process's CUDA context, so ``test_gpu.py`` tries them in a process of their own."""
    if declined:
        count_as_large(0, monkeypatch)
        monkeypatch.setattr(scatter, "_PLACES_A_TERM", 0)
    x = torch.ones(4)
    calls = [
        lambda i: x.scatter_add(0, i, x),
        lambda i: x.expand(2, 4).scatter_add(1, i.view(2, 2), x.view(2, 2)),
        lambda i: x.index_add(0, i, x),
        lambda i: x.index_reduce(0, i, x, "prod"),
        lambda i: x.put(i, x),
        lambda i: F.max_unpool2d(x.view(1, 2, 2), i.view(1, 2, 2), 1),
        lambda i: torch.sparse_coo_tensor(i.expand(2, 4), x, (4, 4), check_invariants=False) @ x[:, None],
    ]
    with replaced():
        for call in calls:
            call(torch.tensor([0, 3, 2, 3]))
            with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
                call(torch.tensor([0, bad, 2, 3]))
