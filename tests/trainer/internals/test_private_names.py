"""Lightning's private names are used in one place of each host alone, and Lightning still has each of them."""

import ast
import copyreg
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_det.trainer.namespaces import in_namespace
from tests.layout.sources import imported_names, nodes, trees
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import NOT_YET_IN_LIGHTNING

INTERNALS = ("trainer/internals/", "loop/fabric.py")
# Every strategy overrides this one to wrap its model, and Lightning has no public method for that.
FOR_STRATEGIES = {"_setup_model"}
_DEFINITION = re.compile(r"(?:def|class) (_\w+)|(?:^\s*|\.)(_\w+)(?=:| =|, [\w., ]+ =)", re.MULTILINE)


@cache
def defined_by_lightning():
    fabric = Path(inspect.getfile(pl.seed_everything)).parents[1]
    files = [*Path(pl.__file__).parent.rglob("*.py"), *fabric.rglob("*.py")]
    found = (_DEFINITION.findall(file.read_text(encoding="utf-8")) for file in files)
    return {"".join(groups) for matches in found for groups in matches}


@cache
def defined_by_others():
    """Lightning's classes inherit or set some of these, but they are not its own."""
    objects = (torch.zeros(1), torch.nn.Identity(), DataLoader([]), torchmetrics.MeanMetric(), copyreg, sys)
    objects += (torch.distributed.Reducer,)
    of_ddp = re.findall(r"\w+", inspect.getsource(DistributedDataParallel))
    return {name for item in objects for name in dir(item)} | {*of_ddp, "_replace", "_asdict", "_fields"}


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id == "self"


def defined_in(tree):
    stored = [node for node in nodes(tree, ast.Attribute, ast.Name) if isinstance(node.ctx, ast.Store)]
    names = {node.attr for node in stored if isinstance(node, ast.Attribute) and is_on_self(node)}
    names |= {node.id for node in stored if isinstance(node, ast.Name)}
    return names | {node.name for node in nodes(tree, ast.FunctionDef, ast.ClassDef)}


def names_in_strings(tree):
    """As `getattr`, `vars` and `in_namespace` are given them. A prefix is no name."""
    calls = [call for call in nodes(tree, ast.Call) if getattr(call.func, "attr", None) == "startswith"]
    prefixes = {node for call in calls for node in ast.walk(call)}
    texts = [node.value for node in nodes(tree, ast.Constant) if isinstance(node.value, str) and node not in prefixes]
    return {name for text in texts if re.fullmatch(r"[\w.]+", text) for name in text.split(".")}


def private_names_used(path, tree):
    """All but those that the file itself gives to `self`."""
    own = defined_in(tree)
    names = {node.attr for node in nodes(tree, ast.Attribute) if not (is_on_self(node) and node.attr in own)}
    names |= names_in_strings(tree) | {part for name in imported_names(path, tree) for part in name.split(".")}
    return {name for name in names if re.match("_(?!det$|det_|lightning_det)[A-Za-z]", name)}


def defined_outside_internals(files):
    return {name for path, tree in files.items() if not path.startswith(INTERNALS) for name in defined_in(tree)}


def overrides_of_strategies(path, tree):
    """The strategies are the only classes outside `internals/` that inherit private methods from Lightning."""
    kinds = nodes(tree, ast.ClassDef) if path.startswith("strategies/") else ()
    inherited = {*dir(pl.strategies.DDPStrategy), *dir(pl.strategies.FSDPStrategy)}
    methods = {node.name for kind in kinds for node in nodes(kind, ast.FunctionDef)}
    return {name for name in methods & inherited - FOR_STRATEGIES if re.match("_[a-z]", name)}


def used_outside_internals(files):
    lightnings = defined_by_lightning() - defined_by_others() - defined_outside_internals(files)
    return sorted(
        f"{path} uses {name}"
        for path, tree in files.items()
        if not path.startswith((*INTERNALS, "transformers/"))  # that host's Trainer has some of the same names
        for name in private_names_used(path, tree) & lightnings | overrides_of_strategies(path, tree)
    )


def test_private_names_are_used_in_one_place():
    found = used_outside_internals(trees())
    assert not found, f"Lightning's private parts belong in {' and '.join(INTERNALS)}, but {', '.join(found)}"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("trainer._signal_connector.teardown()", "_signal_connector"),
        ("getattr(trainer.fit_loop, '_combined_loader', None)", "_combined_loader"),
        ("in_namespace_of(trainer, 'trainer.call._call_callback_hooks')", "_call_callback_hooks"),
        ("from pytorch_lightning.loops import _FitLoop", "_FitLoop"),
        ("class Mine(Strategy):\n    def syncs(self):\n        return self._layer_sync", "_layer_sync"),
        ("class Mine(Strategy):\n    def _setup_optimizer(self): ...", "_setup_optimizer"),
    ],
)
def test_a_use_elsewhere_is_found(code, name):
    assert f"strategies/stray.py uses {name}" in used_outside_internals(trees({"strategies/stray.py": code}))


def gone_from_lightning(files):
    known = defined_by_lightning() | defined_by_others() | defined_outside_internals(files) | NOT_YET_IN_LIGHTNING
    return sorted(
        f"{path} uses {name}"
        for path, tree in files.items()
        if path.startswith(INTERNALS)
        for name in private_names_used(path, tree) - known
    )


def test_the_private_names_exist():
    found = gone_from_lightning(trees())
    assert not found, f"Lightning {pl.__version__} has dropped or renamed private parts: {', '.join(found)}"


@pytest.mark.parametrize("code", ["trainer._gone", "loop._gone = True", "getattr(loop, '_gone', None)"])
def test_a_name_that_is_gone_is_found(code):
    assert f"{INTERNALS[0]}old.py uses _gone" in gone_from_lightning(trees({f"{INTERNALS[0]}old.py": code}))


def resolves(dotted):
    try:
        in_namespace(pl.__name__, dotted)
    except (ImportError, AttributeError):
        return False
    return True


def paths_to_nothing(files):
    prefixes = {"in_namespace_of": "", "in_every_namespace": "", "is_a": "", "named_callbacks": "callbacks."}
    return sorted(
        f"{path} uses {argument.value}"
        for path, tree in files.items()
        for call in nodes(tree, ast.Call)
        if (function := getattr(call.func, "id", None)) in prefixes
        for argument in call.args
        if isinstance(argument, ast.Constant) and not resolves(prefixes[function] + argument.value)
    )


def test_the_dotted_paths_lead_somewhere():
    found = paths_to_nothing(trees())
    assert not found, f"Lightning {pl.__version__} has dropped or moved parts: {', '.join(found)}"
    moved = {"trainer/old.py": "is_a(callback, 'callbacks.Timer', 'loops.Timer')"}
    assert paths_to_nothing(trees(moved)) == ["trainer/old.py uses loops.Timer"]
