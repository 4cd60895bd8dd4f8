"""The package's own kernels for ``scaled_dot_product_attention``."""

import gc
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

from lightning_det import deterministic_mode
from lightning_det.kernels import launcher
from lightning_det.kernels.attention import passes, routing
from lightning_det.kernels.attention.tiles import Card
from tests.kernels.accuracy import Draws, assert_meets_the_standard, errors, results
from tests.kernels.faithful import strides

OURS = "AttentionBackward"
on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs an H100 or its like"
)
pytestmark = [pytest.mark.gpu, on_hopper]


def call(
    queries=200, keys=None, width=64, heads=2, key_heads=None, value_width=None, mask=None, arrange=None, attend=None,
    **options,
):  # fmt: skip
    def case(draws):
        of_keys = key_heads or heads, keys or queries
        sizes = [(heads, queries, width), (*of_keys, width), (*of_keys, value_width or width)]
        inputs = [draws.leaf(2, *size) for size in sizes]
        given = mask(draws, queries, keys or queries) if mask else None
        inputs = map(arrange, inputs) if arrange else inputs
        return (attend or attention)(*inputs, given, enable_gqa=bool(key_heads), **options)

    return case


def padded(draws, queries, keys):
    return (torch.arange(keys) < torch.tensor([keys, keys // 2])[:, None, None, None]).to(draws.device)


def causal_and_padded(draws, queries, keys):
    return padded(draws, queries, keys) & torch.ones(queries, keys, dtype=torch.bool, device=draws.device).tril()


def window(draws, queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool, device=draws.device).tril(200).triu(-200)


def with_a_hole(draws, queries, keys):
    mask = torch.ones(queries, keys, dtype=torch.bool, device=draws.device)
    mask[256:384, 256:384] = False
    return mask


def scattered(draws, queries, keys):
    return (draws.uniform(1, 2, keys, queries) < 0.5).to(draws.device).mT


def bias(draws, queries, keys):
    return draws.leaf(1, 2, queries, keys)


def added(draws, queries, keys):
    return draws.given(torch.where(causal_and_padded(draws, queries, keys), 0, -torch.inf))


def broadcast(*shape, boolean=False, expanded=False, learned=False):
    """A mask that is the same along each axis for which `shape` has 1."""

    def mask(draws, queries, keys):
        terms = draws.leaf(*shape) if learned else draws.normal(*shape)
        terms = terms > -1 if boolean else terms
        return terms.expand(2, 2, queries, keys) if expanded else terms

    return mask


def split_off(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def unaligned(tensor):
    """PyTorch's own kernels cannot read it, so they get a copy."""
    view = torch.cat([tensor, tensor], 3)[..., 3:67]
    return view if torch.are_deterministic_algorithms_enabled() else view.contiguous()


CASES = {
    "plain": call(256),
    "odd sizes": call(131, 77),
    "one query": call(1, 300),
    "two keys": call(300, 2),
    "causal": call(333, is_causal=True),
    "causal, more keys": call(100, 400, is_causal=True),
    "causal, more queries": call(400, 100, is_causal=True),
    "long": call(2100, 2050, 128),
    "long, causal and grouped": call(2100, width=128, heads=6, key_heads=2, is_causal=True),
    "a prime number of heads on one key": call(200, heads=7, key_heads=1, arrange=split_off, is_causal=True),
    "groups divided in two": call(64, 2100, heads=16, key_heads=4),
    "groups left whole": call(64, 4200, heads=8, key_heads=4),
    "several rounds of heads": call(130, heads=101, is_causal=True),
    "scaled": call(scale=0.3),
    "width 32": call(width=32),
    "width 72": call(width=72, is_causal=True),
    "heads split off": call(arrange=split_off, is_causal=True),
    "long, heads split off": call(2048, width=128, arrange=split_off, is_causal=True),
    "time first": call(arrange=lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)),
    "part of a wider tensor": call(arrange=lambda x: torch.cat([x, x], 3)[..., 64:]),
    "unaligned": call(arrange=unaligned),
    "padded": call(500, mask=padded),
    "causal and padded": call(700, width=128, mask=causal_and_padded),
    "padded and grouped": call(500, heads=4, key_heads=1, mask=padded),
    "window": call(900, mask=window),
    "hole": call(700, mask=with_a_hole),
    "scattered": call(150, 210, mask=scattered),
    "bias": call(192, mask=bias),
    "wide bias": call(130, 200, width=128, mask=bias),
    "added mask": call(512, mask=added),
    "added padding": call(300, 333, mask=broadcast(2, 2, 1, 333)),
    "added padding, expanded": call(300, 320, width=128, mask=broadcast(2, 1, 1, 320, expanded=True)),
    "boolean padding, expanded": call(300, 333, mask=broadcast(2, 1, 1, 333, boolean=True, expanded=True)),
    "learned padding": call(300, 320, mask=broadcast(1, 2, 1, 320, learned=True)),
    "expanded bias": call(192, mask=broadcast(1, 2, 192, 192, learned=True, expanded=True)),
    "one batch for all": call(arrange=lambda x: x[:1].expand_as(x)),
    "one head for all": call(arrange=lambda x: x[:, :1].expand_as(x), is_causal=True),
}
# These have too many scores to be left to PyTorch.
OTHER_WIDTHS = {
    "width 8": call(300, width=8),
    "width 100": call(300, width=100, is_causal=True),
    "width 160": call(290, 333, width=160, arrange=split_off),
    "width 256, causal and grouped": call(333, width=256, heads=6, key_heads=2, is_causal=True),
    "width 256, many grouped keys": call(64, 2100, width=256, heads=16, key_heads=4, arrange=split_off),
    "width 256, window": call(900, width=256, mask=window),
    "width 256, bias": call(300, 270, width=256, mask=bias),
    "narrower values": call(333, width=192, value_width=128, arrange=split_off, is_causal=True),
    "wider values": call(300, width=32, value_width=72, mask=padded),
}
FLOAT32 = {
    "width 24": call(300, 333, width=24, mask=padded),
    "causal": call(700, arrange=split_off, is_causal=True),
    "bias": call(300, 270, mask=bias),
    "width 128, window": call(900, width=128, mask=window),
    "narrower values": call(333, width=96, value_width=64, is_causal=True),
}
HOPPER_ONLY = [
    pytest.param(call(300, width=512, is_causal=True), torch.bfloat16, id="width 512"),
    pytest.param(call(300, width=320, mask=bias), torch.bfloat16, id="width 320, bias"),
    pytest.param(call(300, width=256, mask=causal_and_padded), torch.float32, id="width 256 in float32"),
    pytest.param(call(700, width=512, heads=1, is_causal=True), torch.float32, id="width 512 in float32"),
    pytest.param(call(600, 300, 192, value_width=128, mask=bias), torch.float32, id="width 192 in float32"),
]
ON_ANY_CARD = [
    *(pytest.param(case, torch.bfloat16, id=name) for name, case in (CASES | OTHER_WIDTHS).items()),
    *(pytest.param(CASES[name], torch.float16, id=f"{name} in float16") for name in ("causal", "long", "bias")),
    *(pytest.param(case, torch.float32, id=f"{name} in float32") for name, case in FLOAT32.items()),
]


@contextmanager
def preparing_anew():
    """Gives the module that prepares launches, and a way to change it. No call is remembered from outside."""
    with pytest.MonkeyPatch.context() as patch:
        for remembering in (routing.is_served, passes.plan_forward, passes.plan_backward):
            patch.setattr(remembering, "results", {})
        yield import_module("lightning_det.kernels.attention.preparing_triton"), patch


@contextmanager
def by_copy_engine():
    """As in a long call."""
    with preparing_anew() as (preparing, patch):
        patch.setattr(preparing, "_SCORES_FOR_COPY_ENGINE", 0)
        yield


@contextmanager
def by_pointers():
    """As in a short call."""
    with preparing_anew() as (preparing, patch):
        patch.setattr(preparing, "_SCORES_FOR_COPY_ENGINE", torch.inf)
        yield


@contextmanager
def as_on_ampere():
    """With the tiles of other cards, and with Ampere's instructions, which Hopper has too."""
    with preparing_anew() as (preparing, patch):
        for module in (preparing, passes):
            patch.setattr(module, "card_of", lambda device: Card.COMMON)
        patch.setitem(launcher.PINNED, "arch", "sm80")
        yield


on_each_route = pytest.mark.parametrize("route", [by_copy_engine, by_pointers, as_on_ampere])


def node(case, dtype=torch.bfloat16):
    found = case(Draws(dtype)).grad_fn
    if type(found).__name__ == "SliceBackward0":  # of a head that was padded
        found = found.next_functions[0][0]
    return type(found).__name__


@pytest.mark.parametrize(("case", "dtype"), ON_ANY_CARD + HOPPER_ONLY)
def test_meets_the_standard_with_the_same_bits_however_it_reads(case, dtype):
    with by_copy_engine():
        assert_meets_the_standard(case, dtype)
        with deterministic_mode():
            assert node(case, dtype) == OURS
            expected = results(case, Draws(dtype))
    with by_pointers(), deterministic_mode(fill_uninitialized_memory=True):
        assert all(map(torch.equal, results(case, Draws(dtype)), expected))


@pytest.mark.parametrize(("case", "dtype"), ON_ANY_CARD)
def test_the_tiles_of_other_cards_meet_the_standard(case, dtype):
    with as_on_ampere():
        assert_meets_the_standard(case, dtype)


def test_a_slightly_wrong_gradient_does_not(monkeypatch):
    backward = passes.backward

    def spoiled(*arguments):
        grads = backward(*arguments)
        grads[1][:, :, -1] = 0
        return grads

    monkeypatch.setattr(passes, "backward", spoiled)
    with pytest.raises(AssertionError, match="errors"):
        assert_meets_the_standard(CASES["plain"], torch.bfloat16)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.bfloat16).min], ids=str)
def test_rows_that_see_no_key_follow_the_unfused_kernel(hidden):
    def mask(draws, queries, keys):
        shown = (torch.arange(queries)[:, None] % 150 > 129).expand(-1, keys).to(draws.device)
        return shown if hidden is False else draws.given(torch.where(shown, 0, hidden))

    case = call(300, mask=mask)
    exact = results(case, Draws(torch.bfloat16, torch.float64))
    with deterministic_mode(fill_uninitialized_memory=True):
        found = results(case, Draws(torch.bfloat16))
    assert max(errors(found, exact)) < 0.005
    assert bool(found[0][:, :, :130].any()) == (hidden not in (False, -torch.inf))


@on_each_route
@pytest.mark.parametrize(("boolean", "width"), [(False, 64), (True, 64), (False, 256)])
def test_a_mask_that_is_the_same_for_all_keys(boolean, width, route):
    case = call(300, 333, width, mask=broadcast(2, 1, 300, 1, boolean=boolean))
    with sdpa_kernel(SDPBackend.MATH):
        exact = results(case, Draws(torch.bfloat16, torch.float64))
    with route(), deterministic_mode(fill_uninitialized_memory=True):
        assert node(case) == OURS
        assert max(errors(results(case, Draws(torch.bfloat16)), exact)) < 0.005


def test_huge_scores_choose_one_key():
    draws = Draws(torch.bfloat16)
    query, key, value = (draws.normal(2, 2, 300, 64, times=times) for times in (1e15, 1e5, 1))
    exact = attention(query.double(), key.double(), value.double())
    with deterministic_mode():
        assert max(errors([attention(query, key, value)], [exact])) < 0.005


def kept_by_dropout(batch, heads, queries, keys, p):
    """With equal scores, one-hot values show the mask. The draw does not depend on the inputs."""
    query, key = (torch.zeros(batch, heads, size, 64, dtype=torch.bfloat16, device="cuda") for size in (queries, keys))
    parts = []
    for value in torch.eye(keys, dtype=torch.bfloat16, device="cuda").split(64, 1):
        torch.manual_seed(1)
        parts.append(attention(query, key, value.expand_as(key), dropout_p=p) != 0)
    return torch.cat(parts, 3)


@on_each_route
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        pytest.param({}, torch.bfloat16, id="plain"),
        pytest.param({"is_causal": True}, torch.bfloat16, id="causal"),
        pytest.param({"mask": causal_and_padded}, torch.bfloat16, id="masked"),
        pytest.param({"mask": causal_and_padded, "width": 256}, torch.bfloat16, id="wide"),
        pytest.param({"mask": causal_and_padded}, torch.float32, id="float32"),
        pytest.param({"mask": causal_and_padded, "width": 192}, torch.float32, id="wide in float32"),
        pytest.param({"is_causal": True, "width": 256, "value_width": 96}, torch.float32, id="wide and causal"),
    ],
)
def test_dropout_uses_one_mask_in_both_passes(options, dtype, route, monkeypatch):
    # A wide head in float32 is then cut along each axis.
    monkeypatch.setattr("lightning_det.kernels.attention.unfused._QUERIES", 200)
    monkeypatch.setattr("lightning_det.kernels.scratch.FLOOR", 1)

    def unfused(query, key, value, mask, is_causal=False, **_):
        mask = keep.new_ones(320, 320).tril(0 if is_causal else 320) if mask is None else mask
        return ((query @ key.mT / key.size(3) ** 0.5).where(mask, -torch.inf).softmax(3) * keep / 0.7) @ value

    with route(), deterministic_mode():
        keep = kept_by_dropout(2, 2, 320, 320, 0.3)
        exact = results(call(320, attend=unfused, **options), Draws(dtype, torch.float64))
        torch.manual_seed(1)
        found, next_draw = (results(call(320, dropout_p=0.3, **options), Draws(dtype)) for _ in range(2))
    assert max(errors(found, exact)) < (0.005 if dtype == torch.bfloat16 else 1e-5)
    assert min(errors(next_draw, exact)) > 0.1


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_independent_between_places(p):
    with deterministic_mode():
        noise = (kept_by_dropout(4, 8, 512, 512, p).double() - (1 - p)) / (p * (1 - p)) ** 0.5
    rows = noise[:, :, ::2] * noise[:, :, 1::2]
    products = [noise, rows, noise[..., ::2] * noise[..., 1::2], noise[:, ::2] * noise[:, 1::2], noise[:2] * noise[2:]]
    for product in [*products, rows[..., ::2] * rows[..., 1::2]]:
        assert abs(product.mean()) * product.numel() ** 0.5 < 4.5
    # No two rows resemble each other more than chance allows, though a row does resemble itself.
    likeness = noise @ noise.mT / 512
    assert likeness.triu(1).abs().max() < 0.4 < likeness.diagonal(0, 2, 3).min()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(reentrant):
    def gradient(wrap):
        torch.manual_seed(0)
        x = Draws(torch.bfloat16).leaf(2, 2, 100, 64)
        wrap(lambda x: attention(x, x, x, dropout_p=0.3), x).square().sum().backward()
        return x.grad

    with deterministic_mode():
        assert torch.equal(
            gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
        )


def test_other_calls_stay_with_pytorch():
    with deterministic_mode():
        assert node(call()) == OURS
        assert OURS not in (node(call(300, width=520)), node(call(arrange=lambda x: x[0])))
        # Its deterministic kernels cost these little.
        assert OURS not in (node(call(), torch.float32), node(call(width=256)))
        assert node(call(300, width=128, heads=51), torch.float32) != OURS
        # It has only its unfused kernel for these.
        assert node(call(300, key_heads=1), torch.float32) != OURS
        assert OURS not in (node(call(300, width=100, mask=padded)), node(call(300, width=512, key_heads=1)))
        assert results(call(0), Draws(torch.bfloat16))[1].shape == (2, 2, 0, 64)
        with sdpa_kernel(SDPBackend.MATH):
            assert node(call()) != OURS
        with pytest.raises(RuntimeError):
            node(call(mask=lambda draws, queries, keys: padded(draws, queries, keys + 1)))
    assert node(call()) != OURS


@pytest.mark.parametrize(("card", "served"), [(Card.COMMON, True), (None, False)])
def test_other_cards_take_long_calls_if_they_have_tiles(card, served, monkeypatch):
    monkeypatch.setattr(routing, "card_of", lambda device: card)
    with as_on_ampere(), deterministic_mode():
        assert (node(call(300)) == OURS) == served
        assert OURS not in (node(call(200)), node(call(300, width=512)), node(call(300, key_heads=1, mask=padded)))


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads split off": split_off,
    "time first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "part of a wider tensor": lambda x: split_off(torch.cat([x, x], 3))[..., 64:],
    "width not last": lambda x: x.mT.contiguous().mT,
    "one batch for all": lambda x: x[:1].expand_as(x),
    "one head for all": lambda x: x[:, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_lies_in_memory_as_that_of_pytorchs_deterministic_kernels(layout):
    kinds = [{}, {"mask": padded}, {"mask": bias}, {"keys": 100, "is_causal": True}, {"key_heads": 2, "heads": 4}]
    for options in [*kinds, {"key_heads": 2, "heads": 4, "mask": padded}]:
        case = call(192, arrange=LAYOUTS[layout], **options)
        with deterministic_mode(kernels=False):
            stock = case(Draws(torch.bfloat16))
        with deterministic_mode():
            ours = case(Draws(torch.bfloat16))
        assert (type(ours.grad_fn).__name__, strides(ours)) == (OURS, strides(stock)), options


@pytest.mark.parametrize("arrange", [None, split_off])
def test_other_widths_and_float32_lie_in_memory_as_pytorchs_too(arrange):
    kinds = [({"width": 100, "is_causal": True}, torch.bfloat16), ({"is_causal": True}, torch.float32)]
    kinds += [({"width": 192, "value_width": 128, "is_causal": True}, torch.bfloat16)]
    for options, dtype in kinds:
        case = call(300, arrange=arrange, **options)
        with deterministic_mode(kernels=False):
            stock = case(Draws(dtype))
        with deterministic_mode():
            assert (node(case, dtype), strides(case(Draws(dtype)))) == (OURS, strides(stock)), options


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_are_right_in_any_layout(layout):
    with sdpa_kernel(SDPBackend.MATH):
        exact = results(call(192, mask=padded, arrange=LAYOUTS[layout]), Draws(torch.bfloat16, torch.float64))
    with deterministic_mode(fill_uninitialized_memory=True):
        found = results(call(192, mask=padded, arrange=LAYOUTS[layout]), Draws(torch.bfloat16))
    assert max(errors(found, exact)) < 0.005


def test_calls_of_one_shape_do_not_mistake_each_other():
    """Launches are remembered, and each of these needs its own."""
    masks = [None, padded, added, lambda draws, *sizes: draws.normal(1, 2, *sizes), bias]
    for mask in masks * 2:
        assert_meets_the_standard(call(192, mask=mask), torch.bfloat16)


@on_each_route
def test_tensors_may_be_saved_in_another_layout(route):
    case = call(300, arrange=split_off, mask=broadcast(2, 1, 1, 300, expanded=True))
    with route(), deterministic_mode():
        expected = results(case, Draws(torch.bfloat16))
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda x: x):
            output = case(draws := Draws(torch.bfloat16))
        found = torch.autograd.grad(output, draws.leaves, draws.normal(*output.shape))
    assert all(map(torch.equal, found, expected[1:]))


def test_a_remembered_call_holds_no_memory():
    case = call(300, key_heads=1, mask=bias)
    with by_copy_engine(), deterministic_mode():
        before = torch.cuda.memory_allocated()
        results(case, Draws(torch.bfloat16))
        gc.collect()
        assert passes.plan_backward.results
        assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("loss", [torch.sum, torch.linalg.vector_norm])
def test_differentiating_twice_is_refused(loss):
    """Also where the input reaches the loss by another path, and where the output's gradient is a constant."""
    x = Draws(torch.bfloat16).leaf(2, 2, 200, 64)
    with deterministic_mode():
        [grad] = torch.autograd.grad(loss(attention(x, x, x) + x.square()), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(grad.sum(), x)


def test_autocast_reaches_it():
    with deterministic_mode(), torch.autocast("cuda", torch.bfloat16):
        assert node(call(), torch.float32) == OURS


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("heads split off", "causal and padded", "expanded bias", "added padding, expanded"),
        *("width 100", "width 256, causal and grouped", "narrower values"),
    ],
)
def test_compiled_calls_give_the_same_bits(name, dynamic, monkeypatch):
    case = (CASES | OTHER_WIDTHS)[name]
    torch.compiler.reset()
    with deterministic_mode():
        expected = results(case, Draws(torch.bfloat16))
        monkeypatch.setitem(globals(), "attention", torch.compile(attention, fullgraph=True, dynamic=dynamic))
        assert all(map(torch.equal, results(case, Draws(torch.bfloat16)), expected))


def test_a_compiled_call_of_a_wide_head_in_float32_gives_the_same_bits(monkeypatch):
    case = call(600, width=256, mask=padded)
    torch.compiler.reset()
    with deterministic_mode():
        expected = results(case, Draws(torch.float32))
        monkeypatch.setitem(globals(), "attention", torch.compile(attention, fullgraph=True))
        assert all(map(torch.equal, results(case, Draws(torch.float32)), expected))


def test_compiled_dropout_follows_the_generator():
    case = call(attend=torch.compile(lambda *inputs, **options: attention(*inputs, **options)), dropout_p=0.2)
    torch.compiler.reset()
    found = []
    with deterministic_mode():
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            found.append(results(case, Draws(torch.bfloat16)))
    assert all(map(torch.equal, *found[:2]))
    assert not any(map(torch.equal, *found[1:]))


def test_it_can_be_captured_in_a_graph():
    x = Draws(torch.bfloat16).leaf(2, 2, 200, 64)
    mask = causal_and_padded(Draws(torch.bfloat16), 200, 200)

    def step():
        return torch.autograd.grad(attention(x, x, x, mask).square().sum(), x)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with deterministic_mode(), torch.cuda.stream(stream):
        before = step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        mask.fill_(True)
        graph.replay()
        assert torch.equal(captured, step())
        assert not torch.equal(captured, before)
