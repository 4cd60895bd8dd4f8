"""Fails by name where Lightning has dropped a private part that `lightning_det.trainer.internals` relies on."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
from torch.nn.parallel import DistributedDataParallel

from lightning_det.trainer import internals
from lightning_det.trainer.internals.loading import KeyedCombinedLoader
from lightning_det.trainer.internals.loops import mixins_for
from lightning_det.trainer.namespaces import in_namespace_of
from tests.support.namespace import pl

SOURCES = sorted(Path(internals.__file__).parent.glob("*.py"))
OURS = {"_det", "_det_feed", "_getframe", "_reconstructor"}
# Where Lightning lacks these, setting or overriding them does nothing.
SINCE_2_6 = {"_broadcast_sigterm_tensor", "_defer_save_until_validation", "_resuming_from_checkpoint"}
NEW_METHODS = {"_run_to_the_end", "_resume_run", "_watching", "_finish", "requeue"}


def private_names():
    """Each `other._name`. What the package reads from `self` is its own, except in mixins."""
    nodes = [node for source in SOURCES for node in ast.walk(ast.parse(source.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]
    assigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and is_self(node.value)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.attr for node in attributes if not (is_self(node.value) and node.attr in assigned | defined)} - OURS


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


@cache
def names_in_lightning_and_ddp():
    files = [*Path(pl.__file__).parent.rglob("*.py"), Path(inspect.getfile(DistributedDataParallel))]
    return {name for file in files for name in re.findall(r"\w+", file.read_text(encoding="utf-8"))}


def missing(names):
    optional = SINCE_2_6 if pl.__version__.startswith("2.5.") else set()
    return sorted(set(names) - optional)


def test_the_private_names_exist():
    used = private_names()
    assert {"_restarting", "_combined_loader", "_push_all_rebuilt_params"} <= used
    assert missing(used - names_in_lightning_and_ddp()) == []
    assert missing({"_no_such_part"} - names_in_lightning_and_ddp()) == ["_no_such_part"]


def overrides_of_nothing(host, mixin):
    methods = [name for name, value in vars(mixin).items() if inspect.isfunction(value) or isinstance(value, property)]
    return missing(name for name in methods if name not in NEW_METHODS and not hasattr(type(host), name))


@pytest.mark.filterwarnings("ignore")
def test_each_override_has_a_method_to_override():
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    combined = in_namespace_of(trainer, "utilities.CombinedLoader")([])
    for host, mixin in [*mixins_for(trainer).values(), (combined, KeyedCombinedLoader)]:
        assert overrides_of_nothing(host, mixin) == [], type(host).__name__
        assert overrides_of_nothing(object(), mixin)
