"""What the layers leave open: cycles within a layer, loose modules, and who knows a Trainer."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.layout.sources import imported_names, module_of, nodes, trees

JOINS_TRAINER = "diagnose/inside/join_trainer.py"
JOINS_TRANSFORMERS = "diagnose/inside/join_transformers.py"
HOSTS = ("trainer/", "strategies/", "transformers/", JOINS_TRAINER, JOINS_TRANSFORMERS)
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
MOST_LOOSE_MODULES = 5


def cycle_in(files):
    modules = set(map(module_of, files))
    graph = {
        module_of(path): {name if name in modules else name.rpartition(".")[0] for name in imported_names(path, tree)}
        for path, tree in files.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_no_modules_import_each_other():
    assert cycle_in(trees()) == []


@pytest.mark.parametrize(
    "back",
    [
        "import lightning_det.core.a",
        "from lightning_det.core import a",
        "from .a import thing",
        "if TYPE_CHECKING:\n    from lightning_det.core.a import Thing",
        "def late():\n    from . import a",
    ],
)
def test_a_cycle_is_found(back):
    added = {"core/a.py": "from lightning_det.core.b import thing", "core/b.py": back}
    assert set(cycle_in(trees(added))) == {"lightning_det.core.a", "lightning_det.core.b"}


def loose_modules(files):
    return [path for path in files if "/" not in path and not path.startswith("__")]


def test_few_modules_are_loose():
    assert len(loose_modules(trees())) <= MOST_LOOSE_MODULES
    assert "stray.py" in loose_modules(trees({"stray.py": ""}))


def knows_a_trainer(path, tree):
    """By what its code names. Comments and messages may speak of one."""
    names = {node.id for node in nodes(tree, ast.Name)} | {node.attr for node in nodes(tree, ast.Attribute)}
    names |= {node.arg for node in nodes(tree, ast.arg)}
    imports_lightning = any(name.partition(".")[0] in LIGHTNING for name in imported_names(path, tree))
    return imports_lightning or any("trainer" in name.lower() for name in names)


def strays(files):
    return [path for path, tree in files.items() if not path.startswith(HOSTS) and knows_a_trainer(path, tree)]


def test_only_the_hosts_know_lightning():
    assert strays(trees()) == []


@pytest.mark.parametrize(
    "code",
    [
        "import lightning.pytorch",
        "if TYPE_CHECKING:\n    from pytorch_lightning import Callback",
        "def save(trainer): ...",
        "module.trainer.global_step",
    ],
)
def test_knowing_lightning_elsewhere_is_found(code):
    assert "diagnose/stray.py" in strays(trees({"diagnose/stray.py": code}))
    assert "trainer/host_too.py" not in strays(trees({"trainer/host_too.py": code}))


def commands_that_import_a_host(files):
    hosts = tuple(f"lightning_det.{name}." for name in ("trainer", "strategies", "loop", "transformers", "callback"))
    hosts += tuple(f"{name}." for name in LIGHTNING)
    hosts += tuple(f"lightning_det.Deterministic{ending}." for ending in ("", "Loop", "Mixin"))
    return [
        path
        for path, tree in files.items()
        if path.startswith("diagnose/") and any(f"{name}.".startswith(hosts) for name in imported_names(path, tree))
    ]


def test_only_the_joining_files_of_the_commands_import_a_host():
    assert sorted(commands_that_import_a_host(trees())) == [
        "diagnose/inside/join_loop.py",
        JOINS_TRAINER,
        JOINS_TRANSFORMERS,
    ]


@pytest.mark.parametrize(
    "code",
    [
        "from lightning_det.trainer.fit import Fit",
        "from lightning_det import strategies",
        "from lightning_det import DeterministicLoop",
        "from ...loop import interface",
        "if TYPE_CHECKING:\n    from pytorch_lightning import Callback",
        "def late():\n    import lightning_det.trainer",
    ],
)
def test_a_hosts_import_elsewhere_in_the_commands_is_found(code):
    assert "diagnose/inside/stray.py" in commands_that_import_a_host(trees({"diagnose/inside/stray.py": code}))


def untyped_trainers(files):
    return [
        f"{path}:{node.lineno}"
        for path, tree in files.items()
        for node in nodes(tree, ast.arg, ast.AnnAssign)
        if re.match(r"[\w.]*trainer: '?(\w+\.)?Any\b", ast.unparse(node))
    ]


def test_trainers_have_real_types():
    assert untyped_trainers(trees()) == []


@pytest.mark.parametrize("code", ["def save(trainer: Any): ...", "self._trainer: 'typing.Any' = given"])
def test_an_untyped_trainer_is_found(code):
    assert "trainer/vague.py:1" in untyped_trainers(trees({"trainer/vague.py": code}))
