"""`diff` and `show` on the ledgers and checkpoints of real runs."""

import json
import os
import pickle
import shutil
import warnings
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import replace
from fractions import Fraction
from functools import partial

import fsspec
import numpy as np
import pytest
import torch

from lightning_det.cli import main
from lightning_det.ledger.codec import Encoder, decode
from tests.core.test_good_runs import Caches
from tests.state.test_gradients import Adversarial
from tests.support.data import shuffled
from tests.support.model import Model
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

RECIPE = Recipe(val=shuffled, trainer={"max_steps": 6})
MARKUP = "[bold red]x[/] :smile: \x1b[2J"


class Nudged(Model):
    def on_after_backward(self):
        self.last.bias.grad += self.global_step == 3


class Drifting(Model):
    def on_after_backward(self):
        self.norm.running_var += 1


class Marked(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer(MARKUP, torch.tensor(int.from_bytes(os.urandom(4), "little")))


class Tied(Model):
    def __init__(self):
        super().__init__()
        self.norm.bias = self.first.bias


def tie(weights):
    weights["norm.bias"] = weights["first.bias"]


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def command(capsys):
    """Gives the exit status, the JSON and the text, which must agree on that status."""

    def run(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments), "--json"])
        outcome = json.loads(capsys.readouterr().out)
        assert main(list(map(str, arguments))) == status
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text
        return status, outcome, " ".join(text.split())

    return run


@pytest.fixture
def a(tmp_path):
    return train(tmp_path / "a", RECIPE)


def parts_in(root):
    return sorted(root.glob("lightning_det/*/*/rank0/*.ledger"))


def edited(path, edit):
    contents = torch.load(path, weights_only=True)
    edit(contents)
    torch.save(contents, changed := path.with_name("edited.pt"))
    return changed


def test_equal_runs_are_the_same_by_any_of_their_paths(command, tmp_path, a):
    b = train(tmp_path / "b", RECIPE)
    part = parts_in(tmp_path / "b")[0]
    for path in (b.checkpoints[-1], part, *part.parents[:5]):
        status, outcome, text = command("diff", a.checkpoints[-1], path)
        assert (status, outcome["steps"], outcome["environment"]) == (0, 6, {}) and text.startswith("Same: 6 steps")


def test_a_difference_has_its_step_kind_tensor_and_spread(command, tmp_path, a):
    train(tmp_path / "b", replace(RECIPE, model=Nudged))
    status, outcome, text = command("diff", tmp_path / "a", tmp_path / "b")
    first = outcome["difference"]
    assert (status, first["step"], first["rank"], first["kind"], first["names"]) == (1, 3, 0, "grad", ["last.bias"])
    assert [(span["first_step"], span["different"][:1]) for span in outcome["map"][:3]] == [
        (0, []),
        (3, ["grad"]),
        (4, ["loss"]),
    ]
    assert "step 3 (epoch 0, batch 3) on rank 0 Differs: grad (last.bias)" in text and "3 = = = = = X X = X" in text


@pytest.mark.parametrize(("ignore", "status", "report"), [([], 1, "diverged"), (["norm.running_var"], 0, "verified")])
def test_diff_ignores_what_a_resume_does(command, tmp_path, ignore, status, report):
    recipe = replace(RECIPE, model=Drifting, val=None, options={"ignore": ignore, "on_divergence": "warn"})
    whole = train(tmp_path / "b", replace(RECIPE, val=None))
    train(tmp_path / "c", recipe)
    assert command("diff", tmp_path / "b", tmp_path / "c")[0] == status
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert train(tmp_path / "b", recipe, "resumed", whole.checkpoints[1]).report.status == report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "save", "epochs", "report"),
    [
        (partial(Caches, True), {"every_n_train_steps": 2}, 1, "verified"),
        (partial(Caches, False), {"every_n_train_steps": 2}, 1, "diverged"),
        (Adversarial, AT_EPOCH_END, 2, "verified"),
    ],
    ids=["a cache", "no cache", "spent gradients"],
)
def test_diff_passes_over_what_a_resume_does(command, tmp_path, model, save, epochs, report):
    recipe = Recipe(model, save=save, trainer={"max_epochs": epochs}, options={"on_divergence": "warn"})
    whole = train(tmp_path, recipe)
    resumed = train(tmp_path, recipe, "resumed", whole.checkpoints[0])
    assert resumed.report.status == report
    assert command("diff", whole.checkpoints[-1], resumed.checkpoints[-1])[0] == (report == "diverged")


def test_a_run_that_records_fewer_steps_is_no_shorter(command, tmp_path, a):
    train(tmp_path / "b", replace(RECIPE, options={"every_n_steps": 4}))
    status, outcome, _ = command("diff", tmp_path / "a", tmp_path / "b")
    assert (status, outcome["steps"], outcome["length"]) == (0, 2, None)


def test_the_differences_of_two_checkpoints_come_largest_first(command, a):
    def move(contents):
        contents["state_dict"]["first.weight"] *= 1 - 1e-6
        contents["state_dict"]["last.weight"] *= 0.99
        contents["state_dict"]["norm.running_var"][0] = float("nan")

    status, outcome, text = command("diff", a.checkpoints[-1], edited(a.checkpoints[-1], move))
    names = ["norm.running_var", "last.weight", "first.weight"]
    assert (status, [size["name"] for size in outcome["sizes"]], outcome["difference"]["names"]) == (1, names, names)
    assert [float(size["relative"]) for size in outcome["sizes"]] == pytest.approx([float("inf"), 1e-2, 1e-6], rel=0.1)
    assert "last.weight 1.0e-02" in text
    assert command("diff", a.checkpoints[-1], a.checkpoints[-1])[1]["sizes"] == []


def test_the_environments_differences_are_listed(command, tmp_path, a):
    train(tmp_path / "b", replace(RECIPE, options={"kernels": False}))
    status, outcome, text = command("diff", tmp_path / "a", tmp_path / "b")
    assert (status, outcome["environment"]) == (0, {"kernels": [True, False]}) and "kernels True False" in text


def test_a_resumed_run_is_compared_together_with_its_past(command, tmp_path, a):
    stopped = train(tmp_path / "b", RECIPE, max_steps=2)
    status, outcome, text = command("diff", tmp_path / "a", tmp_path / "b")
    assert (status, outcome["steps"], outcome["difference"], outcome["length"]) == (1, 2, None, {"a": 6, "b": 2})
    assert "Length: A has 6 steps, and B 2" in text and "Not compared: 4 steps that only A has" in text
    train(tmp_path / "b", replace(RECIPE, model=Nudged), "resumed", stopped.checkpoints[-1])
    status, outcome, _ = command("diff", tmp_path / "a", tmp_path / "b")
    assert (status, outcome["steps"], outcome["difference"]["step"]) == (1, 6, 3)
    first, second = command("show", tmp_path / "b")[1]["runs"][0]["branches"]
    assert (second["parent"], second["from_batch"], second["steps"]) == (first["name"], 2, 4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda part: part.unlink(),
        lambda part: part.write_bytes(b""),
        lambda part: part.write_bytes(part.read_bytes()[:-60]),
        lambda part: part.write_bytes(part.read_bytes()[:-60] + b"?" * 8 + part.read_bytes()[-52:]),
        lambda part: part.write_bytes(pickle.dumps(Trap(part.parent / "sprung"))),
    ],
    ids=["missing", "empty", "cut", "overwritten", "a pickle"],
)
def test_a_damaged_ledger_is_never_the_same(command, tmp_path, small_parts, a, damage):
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert command("diff", tmp_path / "a", tmp_path / "b")[0] == 0
    damage(part := parts_in(tmp_path / "b")[2])
    for arguments in (["diff", tmp_path / "a"], ["show"]):
        status, _, text = command(*arguments, tmp_path / "b")
        assert status == 2 and part.name in text
    assert not (part.parent / "sprung").exists()


def test_checkpoints_without_their_ledgers_can_differ_but_not_be_the_same(command, tmp_path, a):
    b = train(tmp_path / "b", replace(RECIPE, model=Nudged))
    shutil.move(tmp_path / "b" / "lightning_det", moved := tmp_path / "far" / "away")
    status, _, text = command("diff", a.checkpoints[1], b.checkpoints[1])
    assert status == 2 and "--ledger-dir" in text
    assert command("diff", a.checkpoints[4], b.checkpoints[4])[0] == 1
    assert command("diff", a.checkpoints[1], b.checkpoints[1], "--ledger-dir", moved)[1]["difference"]["step"] == 3


def test_a_checkpoint_is_described(command, a):
    status, outcome, text = command("show", a.checkpoints[1])
    assert (status, outcome["seed"], outcome["ranks"], outcome["position"]["step"]) == (0, 11, 1, 2)
    assert outcome["verifiable"] == {"steps": 4, "first_step": 2, "last_step": 5, "problem": None}
    assert {"python", "numpy", "torch"} <= set(outcome["generators"])
    assert f"torch: {torch.__version__}" in text and "Weights: match their fingerprints" in text
    assert command("show", a.checkpoints[-1])[1]["verifiable"]["steps"] == 0


def test_a_ledger_is_described_at_a_url(command, tmp_path):
    url = f"memory://{tmp_path.name}"
    train(tmp_path, replace(RECIPE, options={"ledger_dir": url}))
    status, outcome, text = command("show", url)
    fsspec.filesystem("memory").rm(url, recursive=True)
    assert (status, outcome["runs"][0]["seed"]) == (0, 11) and "6 steps (global_step 0-5)" in text


@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (lambda saved: saved["state_dict"]["first.weight"][0, 0].add_(1e-6), "first.weight"),
        (lambda saved: saved["state_dict"]["norm.running_var"].neg_(), "norm.running_var"),
        (lambda saved: saved["optimizer_states"][0]["state"][1]["exp_avg"].zero_(), "[1].exp_avg"),
    ],
)
def test_an_altered_tensor_is_named(command, tmp_path, a, edit, name, has_ledger):
    if not has_ledger:
        shutil.rmtree(tmp_path / "a" / "lightning_det")
    assert command("show", edited(a.checkpoints[1], len))[0] == 0
    status, outcome, text = command("show", changed := edited(a.checkpoints[1], edit))
    assert status == 1 and [found.endswith(name) for found in outcome["weights"]["names"]] == [True] and name in text
    status, _, text = command("diff", a.checkpoints[1], changed)
    assert status == 1 and name.rpartition(".")[2] in text and "was altered" in text


def test_a_weight_replaced_by_another_does_not_pass_as_tied(command, tmp_path, a):
    tied = train(tmp_path / "b", replace(RECIPE, model=Tied))
    changed = edited(a.checkpoints[1], lambda saved: tie(saved["state_dict"]))
    assert (command("show", tied.checkpoints[1])[0], command("show", changed)[0]) == (0, 1)
    for side in "ab":
        shutil.rmtree(tmp_path / side / "lightning_det")
    assert (command("show", tied.checkpoints[1])[0], command("show", changed)[0]) == (0, 2)


def test_names_are_printed_as_plain_text(command, tmp_path):
    roots = [tmp_path / f"[blue]{side}" for side in "ab"]
    for root in roots:
        train(root, replace(RECIPE, model=Marked))
    status, outcome, text = command("diff", *roots)
    assert (status, outcome["difference"]["names"]) == (1, [MARKUP])
    assert r"[bold red]x[/] :smile: \x1b[2J" in text and "[blue]a" in text and "\x1b" not in text


def test_bad_input_gets_a_reason(command, tmp_path, a):
    good = a.checkpoints[0]
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.ckpt").write_text("no checkpoint")
    (tmp_path / "cut.ckpt").write_bytes(good.read_bytes()[:2000])
    torch.save({"trap": Trap(tmp_path / "sprung")}, tmp_path / "trap.ckpt")
    torch.save([1], tmp_path / "list.ckpt")
    for name, edit in {
        "foreign": lambda saved: saved.pop("lightning_det"),
        "newer": lambda saved: saved["lightning_det"]["formats"].update(checkpoint=99),
        "hollow": lambda saved: saved["lightning_det"]["ranks"][0]["now"].pop("digests"),
        "number": lambda saved: saved.update(lightning_det=7),
    }.items():
        edited(good, edit).rename(tmp_path / f"{name}.ckpt")
    for name, reason in {
        "absent": "does not exist",
        "empty": "holds no ledger",
        "text.ckpt": "is damaged",
        "cut.ckpt": "is damaged",
        "trap.ckpt": "weights_only=True",
        "list.ckpt": "foreign",
        "foreign.ckpt": "foreign",
        "newer.ckpt": "Upgrade",
        "hollow.ckpt": "is damaged",
        "number.ckpt": "is damaged",
    }.items():
        for arguments in (["show"], ["diff", good]):
            status, outcome, text = command(*arguments, tmp_path / name)
            assert (status, outcome["verdict"]) == (2, "unknown") and reason in text and name in text
    assert not (tmp_path / "sprung").exists()


def test_objects_beside_our_parts_are_passed_over_and_not_run(command, tmp_path, a):
    settings = Namespace(path=tmp_path, rate=np.float32(1), counts=defaultdict(int, a=1), queue=deque([1]), kind=Trap)
    objects = {"hyper_parameters": {"settings": settings, "trap": Trap(tmp_path / "sprung"), "names": {b"", b"a"}}}
    path = edited(a.checkpoints[1], lambda saved: saved.update(objects))
    status, outcome, _ = command("show", path)
    assert (status, outcome["weights"]) == (0, command("show", a.checkpoints[1])[1]["weights"])
    assert command("diff", path, a.checkpoints[1])[0] == 0
    edited(a.checkpoints[1], lambda saved: (saved.update(objects), saved["state_dict"]["last.bias"].add_(1)))
    assert command("show", path)[1]["weights"]["names"] == ["last.bias"]
    assert not (tmp_path / "sprung").exists()


def test_an_object_among_the_weights_needs_trust(command, tmp_path, a):
    path = edited(a.checkpoints[1], lambda saved: saved["state_dict"].update(share=Fraction(1, 3)))
    for arguments in (["show"], ["diff", a.checkpoints[1]]):
        status, _, text = command(*arguments, path)
        assert status == 2 and "fractions.Fraction" in text and "pass --trust" in text
        assert command(*arguments, path, "--trust")[0] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: data[:40] + b"?" + data[41:],
        lambda data, _: data[:40],
        lambda _, header: Encoder().start(header | {"environment": []}),
        lambda _, header: Encoder().start(header | {"environment": {"world size": "2"}}),
    ],
    ids=["overwritten", "cut", "a list", "a string"],
)
def test_a_damaged_header_is_named_wherever_it_lies(command, tmp_path, small_parts, a, damage):
    train(tmp_path / "a", RECIPE, "resumed", a.checkpoints[1], max_steps=3)
    parts = parts_in(tmp_path / "a")
    for part in (parts[0], parts[4], parts[-1]):  # the second lies beyond the resume's start
        data = part.read_bytes()
        part.write_bytes(damage(data, decode(data).header))
        for path in (tmp_path / "a", a.checkpoints[3]):
            for arguments in (["show"], ["diff", path]):
                status, _, text = command(*arguments, path)
                assert status == 2 and f"{part} is damaged" in text
        part.write_bytes(data)
    assert command("show", a.checkpoints[3])[0] == command("diff", tmp_path / "a", tmp_path / "a")[0] == 0


def test_a_folder_with_two_runs_is_shown_but_not_compared(command, tmp_path, a):
    train(tmp_path / "a", RECIPE, "second")
    assert len(command("show", tmp_path / "a")[1]["runs"]) == 2
    status, _, text = command("diff", tmp_path / "a", a.checkpoints[0])
    assert status == 2 and "holds 2 runs" in text


@pytest.mark.filterwarnings("ignore:lightning_det")
def test_show_has_each_resumes_status(command, tmp_path, a):
    train(tmp_path / "a", RECIPE, "verified", a.checkpoints[1])
    train(tmp_path / "a", replace(RECIPE, model=Nudged, options={"on_divergence": "warn"}), "other", a.checkpoints[1])
    train(tmp_path / "a", RECIPE, "longer", a.checkpoints[-1], max_steps=8)
    _, outcome, text = command("show", tmp_path / "a")
    assert [branch["resume"] for branch in outcome["runs"][0]["branches"]] == [
        None,
        {"status": "verified", "verified_steps": 4, "is_final": True},
        {"status": "diverged", "verified_steps": 1, "is_final": True},
        {"status": "restored", "verified_steps": 0, "is_final": True},
    ]
    assert "verified, 4 steps" in text


def test_show_has_the_status_of_a_resume_that_is_still_comparing(command, tmp_path, a):
    shown = []
    resumed = prepare(tmp_path / "a", RECIPE, "resumed", a.checkpoints[1])
    resumed.model.on_validation_start = lambda: shown.append(command("show", tmp_path / "a")[2])
    resumed.fit()
    assert "verified, 2 steps so far" in shown[0]
