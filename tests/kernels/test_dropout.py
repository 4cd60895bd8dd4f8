import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_det import deterministic_mode
from lightning_det.kernels import launching, uncovered_dropout
from lightning_det.kernels.masks import keep_mask

LAYERS = {
    nn.Dropout: (5, 301),
    nn.Dropout1d: (8, 9, 3),
    nn.Dropout2d: (8, 9, 3, 2),
    nn.Dropout3d: (40, 2, 3, 2),
    nn.AlphaDropout: (5, 301),
    nn.FeatureAlphaDropout: (8, 9, 3, 2),
}


@pytest.fixture(autouse=True)
def portable(stock_pytorch):
    with deterministic_mode(portable_dropout=True):
        torch.manual_seed(0)
        yield


def run(layer, shape, device="cpu", dtype=torch.float32):
    """The output, the gradient and the host generator's state afterwards."""
    torch.manual_seed(0)
    x = torch.randn(shape).to(device, dtype).requires_grad_()
    output = layer(x * 1)
    output.sum().backward()
    return output.detach().cpu(), x.grad.cpu(), torch.get_rng_state()


def test_the_mask_is_pinned(device):
    bits = keep_mask(torch.tensor(12345), [32], 0.5, torch.device(device))
    assert "".join(str(int(bit)) for bit in bits) == "01111110001101001111101101100111"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_cpu_and_gpu_agree(layer, in_place, dtype):
    expected = run(layer(0.3, in_place), LAYERS[layer], "cpu", dtype)
    on_gpu = torch.cuda.get_rng_state()
    torch.testing.assert_close(run(layer(0.3, in_place), LAYERS[layer], "cuda", dtype), expected, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), on_gpu)
    assert not launching._triton_failed
    with deterministic_mode():
        assert not torch.equal(*(run(layer(0.3), LAYERS[layer], device, dtype)[0] for device in ("cpu", "cuda")))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_gives_pytorchs_values_for_one_draw_of_the_host_generator(layer, in_place):
    ones = torch.ones(LAYERS[layer])
    ours, after = layer(0.3, in_place)(ones.clone()), torch.get_rng_state()
    torch.manual_seed(0)
    torch.randint(1 << 62, ())
    assert torch.equal(torch.get_rng_state(), after)
    with deterministic_mode():
        torch.manual_seed(0)
        stock = layer(0.3, in_place)(ones.clone())
    assert not torch.equal(torch.get_rng_state(), after)
    torch.testing.assert_close(ours.unique(), stock.unique())
    for dim in range(ones.ndim):
        assert (ours.diff(dim=dim) == 0).all() == (stock.diff(dim=dim) == 0).all()


def test_in_place_changes_its_input():
    x = torch.ones(100)
    assert F.dropout(x, inplace=True) is x
    assert x.unique().tolist() == [0, 2]


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_statistics(p, device):
    count = 1 << 20
    first, second = (F.dropout(torch.ones(count, device=device), p).eq(0).double() for _ in range(2))

    def deviations(a, b):
        return abs(float(((a - p) * (b - p)).mean())) / (p * (1 - p)) * count**0.5

    assert abs(first.mean() - p) < 5 * (p * (1 - p) / count) ** 0.5
    assert all(deviations(first, first.roll(lag)) < 6 for lag in (1, 2, 8, 1024, 2048))
    assert deviations(first, second) < 6 < deviations(first, first)


def test_the_mask_ignores_the_memory_format_and_keeps_it(device):
    x = torch.ones(2, 3, 4, 5, device=device)
    plain = F.dropout(x)
    torch.manual_seed(0)
    other = F.dropout(x.contiguous(memory_format=torch.channels_last))
    assert torch.equal(other, plain)
    assert other.is_contiguous(memory_format=torch.channels_last)


def test_draws_nothing_where_pytorch_draws_nothing(device):
    x, state = torch.ones(4, device=device), torch.get_rng_state()
    assert F.dropout(x, 0.0).tolist() == F.dropout(x, training=False).tolist() == [1] * 4
    assert F.dropout(x, 1.0).tolist() == [0] * 4
    assert F.dropout(x[:0]).shape == (0,)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.dropout(x, 1.5, True)


def test_acts_in_inference_mode_and_only_in_deterministic_mode():
    ours = F.dropout(torch.ones(100))
    torch.manual_seed(0)
    with torch.inference_mode():
        assert torch.equal(F.dropout(torch.ones(100)), ours)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(False)
    assert not torch.equal(F.dropout(torch.ones(100)), ours)


@pytest.mark.parametrize("reentrant", [False, True])
def test_survives_activation_checkpointing(reentrant, device):
    block = nn.Sequential(nn.Dropout(), nn.Tanh(), nn.Dropout())
    expected = run(block, (300,), device)
    found = run(lambda x: checkpoint(block, x, use_reentrant=reentrant), (300,), device)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    careless = run(lambda x: checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=False), (300,), device)
    assert not torch.equal(careless[1], expected[1])


def test_the_host_generator_is_all_the_state(device):
    x = torch.ones(100, device=device)
    F.dropout(x)
    state, expected = torch.get_rng_state(), F.dropout(x)
    assert not torch.equal(F.dropout(x), expected)
    torch.set_rng_state(state)
    assert torch.equal(F.dropout(x), expected)


def test_tracing_keeps_it(device):
    torch.compiler.reset()
    block = nn.Sequential(nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout())
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(4, 20, 3), (5, 30, 2)]:
        torch.testing.assert_close(run(compiled, shape, device), run(block, shape, "cpu"))


class OwnAttention(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.attn_drop, self.proj_drop = nn.Dropout(rate), nn.Dropout(0.5)

    def forward(self, x):
        return self.proj_drop(F.scaled_dot_product_attention(x, x, x, dropout_p=self.attn_drop.p))


@pytest.mark.filterwarnings("ignore:dropout option")
def test_names_the_layers_it_cannot_cover():
    def model(rate):
        layers = {"rnn": nn.GRU(2, 2, 2, dropout=rate), "block": nn.TransformerEncoderLayer(2, 1, 2, rate)}
        return nn.ModuleDict(layers | {"own": OwnAttention(rate), "one": nn.LSTM(2, 2, dropout=0.5), "d": nn.Dropout()})

    assert uncovered_dropout(model(0.1)) == ["rnn", "block.self_attn", "own"]
    assert uncovered_dropout(model(0.0)) == []
    assert uncovered_dropout(nn.LSTM(2, 2, 2, dropout=0.5)) == ["LSTM"]
