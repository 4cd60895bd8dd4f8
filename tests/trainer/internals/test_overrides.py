"""An override of a method that Lightning has renamed would never be called, and nothing would fail."""

import ast
import importlib
import inspect
from functools import cache

import pytest

from lightning_det import Deterministic
from lightning_det.trainer.internals.logged import _RestoredResults
from lightning_det.trainer.internals.patches import Mixin
from tests.layout.sources import module_of, nodes, trees
from tests.support.namespace import pl
from tests.trainer.internals.assumptions import NOT_YET_IN_LIGHTNING, Journal, fit


@pytest.fixture
def patched(tmp_path):
    """Each mixin that a real fit applies, with Lightning's class that it is applied to."""
    pairs = set()

    def look(module):
        for made in subclasses(Mixin):
            *_, mixin, original = (Mixin, *made.__bases__)
            if not issubclass(original, Mixin) and original is not object:
                pairs.add((mixin, original))

    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    fit(tmp_path, Journal(on_train_end=look), callbacks=[Deterministic(autoresume=tmp_path / "job"), saver])
    results = pl.Trainer(logger=False).fit_loop.epoch_loop._results
    pairs.add((_RestoredResults, type(results)))  # only a resume applies it
    return {(mixin, original) for mixin, original in pairs if original.__module__.startswith(pl.__name__)}


def subclasses(kind):
    return {descendant for child in kind.__subclasses__() for descendant in (child, *subclasses(child))}


@cache
def mixins_in_the_source():
    """Those from which no other inherits."""
    files = {path: tree for path, tree in trees().items() if path.startswith("trainer/")}
    named = [(module_of(path), node.name) for path, tree in files.items() for node in nodes(tree, ast.ClassDef)]
    kinds = {getattr(importlib.import_module(module), name, object) for module, name in named}
    mixins = {kind for kind in kinds if issubclass(kind, Mixin)}
    return mixins - {base for mixin in mixins for base in mixin.__bases__}


def overrides(mixin):
    """The methods that a mixin adds are named `_det_*`."""
    members = {
        name: value
        for kind in reversed(mixin.__mro__[: mixin.__mro__.index(Mixin)])
        for name, value in vars(kind).items()
    }
    methods = {
        name: value for name, value in members.items() if inspect.isfunction(value) or isinstance(value, property)
    }
    exempt = {*vars(Mixin), *NOT_YET_IN_LIGHTNING}
    return {name: value for name, value in methods.items() if not name.startswith("_det_") and name not in exempt}


def misfit(override, original):
    if original is None:
        return "is gone"
    if isinstance(override, property) != isinstance(original, property):
        return "has changed between method and property"
    if inspect.isfunction(override):
        parameters = inspect.signature(original).parameters.values()
        positional = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
        try:
            inspect.signature(override).bind(*positional)
        except TypeError:
            return f"now takes {', '.join(item.name for item in positional)}"
    return None


def misfits(mixin, original):
    found = {name: misfit(value, getattr(original, name, None)) for name, value in overrides(mixin).items()}
    return [f"{original.__name__}.{name} {how}; {mixin.__module__} overrides it" for name, how in found.items() if how]


def test_each_override_has_a_method_to_override(patched):
    assert mixins_in_the_source() <= {mixin for mixin, _ in patched}, "This test's fit has to apply every mixin"
    found = sorted(text for pair in patched for text in misfits(*pair))
    assert found == [], f"In Lightning {pl.__version__}: {'. '.join(found)}. A method of our own is named _det_*."


def test_each_kind_of_misfit_is_found():
    class Outdated(Mixin):
        def _run_prelude(self): ...
        def fit(self): ...
        def global_step(self): ...
        def _teardown(self): ...
        def _det_own(self): ...

    gone, arguments, kind = misfits(Outdated, pl.Trainer)
    assert gone.startswith("Trainer._run_prelude is gone")
    assert arguments.startswith("Trainer.fit now takes self, model")
    assert kind.startswith("Trainer.global_step has changed between method and property")
