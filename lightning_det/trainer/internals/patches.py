"""Adds behaviour to Lightning's objects for one fit, by giving each a subclass of its own class."""

import copyreg
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Original = Any
else:
    Original = object


class Mixin(Original):
    """Its subclasses override methods of Lightning's class, and reach the originals through `super()`."""

    _det: Any  # the part of this package that the overrides work with

    def _det_as_lightning_has_it(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if name != "_det"}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Spawned workers may be sent the whole trainer. They get Lightning's own objects.
        original = original_class(self)
        if original.__reduce__ is not object.__reduce__:
            return original, *original.__reduce__(self)[1:]
        state: Any = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        plain = self._det_as_lightning_has_it(state)
        return copyreg._reconstructor, (original, object, None), plain  # type: ignore[attr-defined]


@cache
def _mixed(mixin: type, original: Any) -> type:
    # Lightning uses class names as keys in checkpoints and profiles.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    metaclass = type(original)
    # Python changes an object's class only to one that has its memory layout, which the first base decides.
    layout = metaclass(original.__name__, (original,), dict(names))
    return metaclass(original.__name__, (layout, mixin, original), dict(names))


def mix_into(target: Any, mixin: type, part: Any) -> None:
    if not isinstance(target, Mixin):
        original: type = type(target)
        target.__class__ = _mixed(mixin, original)
    vars(target)["_det"] = part


def original_class(target: Mixin) -> Any:
    return type(target).__bases__[-1]


class Patches:
    def __init__(self) -> None:
        self._applied: dict[str, tuple[Any, type, Any]] = {}

    def apply(self, role: str, target: Any, mixin: type, part: Any) -> None:
        """A role's earlier holder, such as a loader that was reloaded, is released."""
        earlier = self._applied.pop(role, None)
        if earlier and all(earlier[0] is not other for other, *_ in self._applied.values()):
            _release(earlier[0])
        self._applied[role] = target, mixin, part
        mix_into(target, mixin, part)

    def remove(self) -> None:
        for target, *_ in self._applied.values():
            _release(target)
        self._applied = {}

    @contextmanager
    def lifted(self) -> Iterator[None]:
        applied = self._applied
        self.remove()
        try:
            yield
        finally:
            for role, patch in applied.items():
                self.apply(role, *patch)


def _release(target: Any) -> None:
    if isinstance(target, Mixin):
        target.__class__ = original_class(target)
        for name in ("_det", "_det_group"):
            target.__dict__.pop(name, None)


def do_nothing(*arguments: Any, **options: Any) -> None:
    pass
