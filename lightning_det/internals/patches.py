"""Adds behaviour to Lightning's objects for one fit, by giving each a subclass of its own class."""

import copyreg
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_det.run import Run

    Host = Any
else:
    Host = object

_OURS = ("_det", "_det_feed")


class Mixin(Host):
    """Its subclasses override methods of the host, and reach the originals through `super()`."""

    _det: "Run"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Spawned workers may be sent the whole trainer. They get Lightning's own objects.
        state: Any = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        plain = {name: value for name, value in state.items() if name not in _OURS}
        if "_det_feed" in state:
            plain["_iterator"] = None
        return copyreg._reconstructor, (type(self).__bases__[-1], object, None), plain  # type: ignore[attr-defined]


@cache
def _mixed(mixin: type, host: Any) -> type:
    # Lightning uses class names as keys in checkpoints and profiles.
    names = {"__module__": host.__module__, "__qualname__": host.__qualname__}
    metaclass = type(host)
    # Python changes an object's class only to one that has its memory layout, which the first base decides.
    layout = metaclass(host.__name__, (host,), dict(names))
    return metaclass(host.__name__, (layout, mixin, host), dict(names))


class Patches:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._applied: dict[str, tuple[Any, type]] = {}

    def apply(self, role: str, target: Any, mixin: type) -> None:
        """A role's earlier holder, such as a loader that was reloaded, is released."""
        earlier = self._applied.pop(role, None)
        if earlier and all(earlier[0] is not other for other, _ in self._applied.values()):
            _release(earlier[0])
        self._applied[role] = target, mixin
        if not isinstance(target, Mixin):
            host: type = type(target)
            target.__class__ = _mixed(mixin, host)
        vars(target)["_det"] = self._run

    def remove(self) -> None:
        for target, _ in self._applied.values():
            _release(target)
        self._applied = {}

    @contextmanager
    def lifted(self) -> Iterator[None]:
        applied = self._applied
        self.remove()
        try:
            yield
        finally:
            for role, (target, mixin) in applied.items():
                self.apply(role, target, mixin)


def _release(target: Any) -> None:
    if isinstance(target, Mixin):
        target.__class__ = type(target).__bases__[-1]
        for name in _OURS:
            target.__dict__.pop(name, None)
