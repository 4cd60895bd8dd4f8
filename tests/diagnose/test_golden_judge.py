"""The recorder, the file and the judge of `golden`, driven within this process."""

import codecs
import copy
import itertools
import json
import pickle
from functools import cache, partial, wraps

import pytest
import torch
from torch import nn

from benchmarks.golden import changes, programs, verdicts
from benchmarks.golden.trials import through_a_file, trial_of
from lightning_det import DeterministicLoop
from lightning_det.diagnose.golden import file
from lightning_det.diagnose.golden.command import compare
from lightning_det.diagnose.golden.sketch import distance, sketch_of
from lightning_det.diagnose.golden.text import print_golden
from lightning_det.diagnose.outcome import CannotTellError, exit_code_of_golden
from lightning_det.diagnose.screen import Screen

STEPS = 4
SECRET = "a patient's name"


def decorated(function):
    @wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.calls = 0

    @decorated
    def forward(self, x):
        self.calls += 1
        return self.function(x, self.calls - 1)


def usual(x, step):
    return x.tanh()


def rewritten(x, step):
    return 2 * torch.sigmoid(2 * x) - 1


def train(activation=usual, *, name="body", wrap=lambda layers: layers, steps=6, rows=lambda x: x, **options):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 16), Activation(activation), nn.Dropout(0.1), nn.Linear(16, 16)]
    model = nn.ModuleDict({name: nn.Sequential(*wrap(layers))})
    device = options.get("device", "cpu")
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options.get("adam", {}))
    batches = [{SECRET: SECRET, "x": rows(x), "y": torch.arange(8)} for x in torch.randn(6, 8, 16)[:steps]]
    with DeterministicLoop(model, optimizer) as loop:
        for _ in loop.epochs(1):
            for batch in loop.batches(batches):
                with torch.autocast(device, torch.bfloat16, enabled=options.get("bf16", False)):
                    loss = nn.functional.cross_entropy(model[name](batch["x"].to(device)), batch["y"].to(device))
                loop.record(loss=loss if options.get("records", True) else None)
                optimizer.zero_grad()
                loss.backward()
                options.get("before_update", id)(model)
                optimizer.step()


@cache
def baseline():
    return through_a_file(train, STEPS)


def against(recorded=None, **change):
    return compare(recorded or baseline(), lambda _, nudge: trial_of(partial(train, **change), STEPS, nudge))


def summary(outcome):
    first = outcome["first"] or {}
    return outcome["verdict"], first.get("phase"), first.get("module"), first.get("step")


def with_identity(layers):
    return [nn.Identity(), *layers]


def regrouped(layers):
    return [nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:])]


def with_a_frozen_bias(layers):
    layers[0].bias.requires_grad_(False)
    return layers


def halve_a_gradient(model):
    model["body"][0].bias.grad /= 2


def shrink_a_weight(model):
    model["body"][3].weight.data *= 0.999


CASES = {
    "unchanged": ({}, ("same", None, None, None)),
    "renamed": ({"name": "trunk"}, ("same", None, None, None)),
    "a layer that shifts the names": ({"wrap": with_identity}, ("same", None, None, None)),
    "scripted": ({"wrap": lambda layers: [torch.jit.script(layers[0]), *layers[1:]]}, ("same", None, None, None)),
    "no loss recorded": ({"records": False}, ("same", None, None, None)),
    "copies its model": ({"before_update": lambda model: pickle.dumps(copy.deepcopy(model))}, ("same", *[None] * 3)),
    "rewritten": ({"activation": rewritten}, ("rounding", "forward", "body.1", 0)),
    "rewritten and shifted": ({"activation": rewritten, "wrap": with_identity}, ("rounding", "forward", "body.2", 0)),
    "data rounded otherwise": ({"rows": lambda x: x / 3 * 3}, ("rounding", "data", None, 0)),
    "a rate rounded otherwise": ({"adam": {"lr": 1e-3 * (1 + 2**-50)}}, ("rounding", "settings", None, 0)),
    "changed": ({"activation": lambda x, _: x.tanh() * 1.0001}, ("different", "forward", "body.1", 0)),
    "changed and renamed": (
        {"activation": lambda x, _: x.sin(), "name": "trunk"},
        ("different", "forward", "trunk.1", 0),
    ),
    "changed and regrouped": (
        {"activation": lambda x, _: x.sin(), "wrap": regrouped},
        ("different", "forward", "body.0.1", 0),
    ),
    "frozen": ({"wrap": with_a_frozen_bias}, ("different", "backward", "body.0", 0)),
    "a rate of 0": ({"adam": {"lr": 0.0}}, ("different", "optimizer", "body.0", 0)),
    "changed later": (
        {"activation": lambda x, step: x.sin() if step > 1 else x.tanh()},
        ("different", "forward", "body.1", 2),
    ),
    "not a number": ({"activation": lambda x, _: x * torch.nan}, ("different", "forward", "body.1", 0)),
    "a gradient": ({"before_update": halve_a_gradient}, ("different", "backward", "body.0", 0)),
    "a gradient behind rounding": (
        {"activation": rewritten, "before_update": halve_a_gradient},
        ("different", "backward", "body.0", 0),
    ),
    "an update": ({"before_update": shrink_a_weight}, ("different", "optimizer", "body.3", 0)),
    "a setting": ({"adam": {"eps": 1e-9}}, ("different", "settings", None, 0)),
    "other data": ({"rows": lambda x: x.flip(0)}, ("different", "data", None, 0)),
    "a stray draw": ({"before_update": lambda _: torch.rand(1)}, ("different", "draws", None, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_change_gets_its_verdict_and_its_place(name, capsys):
    change, expected = CASES[name]
    outcome = against(**change)
    assert summary(outcome) == expected
    print_golden(Screen(), outcome)
    assert capsys.readouterr().out.lower().startswith(expected[0])


def returning(function):
    """The activation returns a dict, of which the next layer reads one entry."""
    return lambda layers: [layers[0], Activation(function), Activation(lambda found, _: found["y"] * 2), *layers[2:]]


@cache
def baseline_of_a_dict():
    return through_a_file(partial(train, wrap=returning(lambda x, _: {"y": x.tanh(), "unused": x.cos()})), STEPS)


@pytest.mark.parametrize(
    ("function", "verdict", "module"),
    [
        (lambda x, _: {"more": x.exp(), "y": x.tanh(), "unused": x.cos()}, "same", None),
        (lambda x, _: {"y": x.tanh()}, "same", None),
        (lambda x, _: {"unused": x.cos(), "y": rewritten(x, 0)}, "rounding", "body.1"),
        (lambda x, _: {"y": x.tanh(), "unused": x.sin()}, "different", "body.1"),
    ],
)
def test_each_tensor_of_an_output_is_compared_by_itself(function, verdict, module):
    outcome = against(baseline_of_a_dict(), wrap=returning(function))
    assert (outcome["verdict"], summary(outcome)[2]) == (verdict, module)


@pytest.mark.parametrize("steps", [3, 4])
def test_a_short_training_says_that_nothing_after_it_ran(steps, capsys):
    print_golden(Screen(), against(through_a_file(partial(train, steps=steps), STEPS), steps=steps))
    assert ("Nothing after it" in capsys.readouterr().out) == (steps < STEPS)


def test_the_size_and_the_line_are_those_of_the_change():
    first = against(activation=lambda x, _: x.tanh() * 1.001)["first"]
    assert 0.4e-3 < first["relative"] < 2e-3 and first["twin"] < 1e-6
    assert first["place"].endswith(f"test_golden_judge.py:{Activation.forward.__wrapped__.__code__.co_firstlineno + 3}")


@pytest.mark.parametrize(("recorded", "now", "verdict"), [(6, 3, "different"), (3, 6, "different"), (6, 4, "same")])
def test_only_the_recorded_steps_count_for_the_length(recorded, now, verdict):
    outcome = against(through_a_file(partial(train, steps=recorded), STEPS), steps=now)
    assert summary(outcome)[:2] == (verdict, "length" if verdict == "different" else None)


def test_a_run_that_does_not_repeat_is_unknown():
    factors = itertools.count(2)
    with pytest.raises(CannotTellError, match=r"does not repeat: two runs of it differ in body\.1"):
        against(activation=lambda x, _: x * next(factors))


def test_rounding_is_that_of_autocast():
    recorded = through_a_file(partial(train, bf16=True), STEPS)
    assert summary(against(recorded, bf16=True, before_update=shrink_a_weight))[:2] == ("different", "optimizer")
    assert against(bf16=True)["verdict"] == "different"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bf16", [False, True])
def test_each_verdict_on_a_device(device, bf16):
    recorded = through_a_file(partial(train, device=device, bf16=bf16), STEPS)
    run = partial(against, recorded, device=device, bf16=bf16)
    assert recorded.epsilon == (2**-7 if bf16 else 2**-23)
    assert run()["verdict"] == "same"
    assert summary(run(activation=rewritten)) == ("rounding", "forward", "body.1", 0)
    assert summary(run(activation=lambda x, _: x.relu())) == ("different", "forward", "body.1", 0)


def test_compiled_code_stays_whole_and_shows_its_precision():
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4))
        step = torch.compile(torch.autocast("cpu")(lambda x: model(x)), fullgraph=True, backend="eager")
        optimizer = torch.optim.SGD(model.parameters())
        with DeterministicLoop(model, optimizer) as loop:
            for _ in loop.steps(12):  # more than the compiler's limit of new compilations
                step(torch.ones(4)).sum().backward()
                optimizer.step()

    trial = trial_of(program, 12)
    assert (len(trial.steps), trial.epsilon, trial.steps[0].places["forward"]) == (12, 2**-7, {})


def test_a_compiled_sequence_may_have_many_kinds_of_layers():
    """The compiler takes the hooks for functions of their own there, and must not compile them for each kind."""
    kinds = nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.CELU, nn.Tanh, nn.Mish, nn.Sigmoid, nn.Softsign

    def wrap(layers):
        sequence = nn.Sequential(*(kind() for kind in kinds), layers[1])
        sequence.compile(fullgraph=True, backend="eager")
        return [layers[0], sequence]

    assert len(trial_of(partial(train, lambda x, _: x.tanh(), wrap=wrap), 1).steps) == 1


def test_another_environment_is_named():
    recorded = copy.deepcopy(baseline())
    recorded.environment["torch"] = "1.0"
    outcome = against(recorded)
    assert (outcome["verdict"], outcome["environment"]) == ("same", [f"torch was 1.0 and is {torch.__version__}"])


@pytest.mark.parametrize(
    ("verdict", "statuses"), [("same", [0, 0]), ("rounding", [1, 0]), ("different", [1, 1]), ("unknown", [125, 125])]
)
def test_the_exit_statuses(verdict, statuses):
    assert [exit_code_of_golden(verdict, allows_rounding=allows) for allows in (False, True)] == statuses


def test_the_file_has_the_same_bytes_and_no_text_of_the_data():
    text = file.text_of(baseline())
    assert text == file.text_of(through_a_file(train, STEPS))
    assert text.isascii() and "patient" not in text and "test_golden" not in text


def test_a_few_values_of_the_data_get_no_sums():
    def few(count):
        return through_a_file(partial(train, rows=lambda x: x[:, :count], wrap=pad), 1)

    def pad(layers):
        return [nn.Identity(), nn.AdaptiveAvgPool1d(16), *layers]

    for count, has_sums in ((7, False), (8, True)):
        recorded = few(count)
        gauges = recorded.steps[0].totals["data"].gauge, recorded.places["forward"][0].gauge
        assert [gauge is not None for gauge in gauges] == [has_sums] * 2


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4).encode(),
    ],
)
def test_an_editor_does_the_file_no_harm(tmp_path, rewrite):
    (path := tmp_path / "golden").write_bytes(rewrite(file.text_of(baseline())))
    assert file.read(path) == baseline()
    file.check_target(path)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: text.replace('"lr":0.001', '"lr":0.002'), "checksum"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2"),
        (lambda text: "[1]", "no golden file"),
        (lambda text: "", "damaged"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, reason):
    (path := tmp_path / "golden").write_text(damage(file.text_of(baseline())))
    with pytest.raises(CannotTellError, match=reason):
        file.read(path)


def test_the_sketch_of_version_1_is_pinned():
    sketch = sketch_of(torch.arange(5000.0))
    assert (file.VERSION, sketch.digest, sketch.sums[:2]) == (
        1,
        0x156C6BC70C7D0E6D,
        pytest.approx([43981.742, -3414.235]),
    )


@pytest.mark.parametrize("shape", [(3,), (64, 1024), (1100, 1000)])
@pytest.mark.parametrize("kind", ["noise", "offset", "one value"])
def test_the_sums_estimate_a_distance(shape, kind):
    rng = torch.Generator().manual_seed(0)
    tensor = torch.randn(shape, generator=rng)
    moved = tensor + {"noise": torch.randn(shape, generator=rng), "offset": 1, "one value": 0}[kind] * 1e-3
    moved.view(-1)[-1] += 1e-3
    ratio = distance(sketch_of(tensor).sums, sketch_of(moved).sums) / (tensor - moved).norm()
    assert 0.2 < ratio < 2


@pytest.mark.parametrize("odd", [torch.Tensor.to_sparse, torch.Tensor.bool, torch.Tensor.cfloat, torch.Tensor.long])
def test_any_kind_of_tensor_has_a_sketch(odd):
    assert sketch_of(odd(torch.eye(4))).norm == 2


def planted(table, verdict):
    """Leaves out the changes that need a compiler or a process of their own."""
    for model, named in table.items():
        for change, module in named.items():
            if change not in ("torch.compile", changes.OTHER_INSTRUCTIONS, "two threads"):
                marks = (
                    [] if model == "cnn" and change in ("channels in two halves", "wrong epsilon") else pytest.mark.slow
                )
                yield pytest.param(model, change, verdict, module, marks=marks)


@pytest.mark.parametrize(
    ("model", "change", "verdict", "module"),
    [*planted(changes.HARMLESS, "rounding"), *planted(changes.BUGS, "different")],
)
def test_the_benchmarks_changes_in_float32(model, change, verdict, module):
    result = verdicts.judged(programs.Program(model, "float32", change))
    is_exact_here = verdict == "rounding" and result.verdict == "same"  # a CPU's kernels may add in just that order
    assert is_exact_here or (result.verdict == verdict and module in (None, result.module))


@pytest.mark.libraries
def test_the_file_of_gpt2_is_small():
    """GPT-2 small has these modules and parameters. Their widths add only a few digits to each line."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def program():
        torch.manual_seed(0)
        gpt2 = GPT2LMHeadModel(GPT2Config(n_embd=24, vocab_size=64, n_positions=16))
        model = nn.ModuleDict({"model": gpt2})
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=30)
        with DeterministicLoop(model, optimizer) as loop:
            for _ in loop.steps(20):
                tokens = torch.randint(64, (2, 16))
                loss = gpt2(tokens, labels=tokens).loss
                loop.record(loss=loss)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()

    recorded = through_a_file(program, 20)
    size = len(file.text_of(recorded))
    print(size)
    assert len(recorded.places["backward"]) == 148 and size < 96_000
