"""Follows which of Lightning's two namespaces the user imports, and never imports one itself.

Importing a namespace takes seconds and resets its logger's level, and `lightning` may be a file of the user's.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")

_actions: list[Callable[[str], None]] = []


def imported_namespaces() -> list[str]:
    return [namespace for namespace in NAMESPACES if sys.modules.get(namespace)]


def when_imported(action: Callable[[str], None]) -> None:
    """Calls `action` once with each namespace's name: now if it is imported, and otherwise as soon as it is."""
    if not _actions:
        sys.meta_path.insert(0, _Finder())
    _actions.append(once := cache(action))  # a reload, or another import hook, brings a namespace by again
    for namespace in imported_namespaces():
        once(namespace)


class _Finder:
    """Leaves the finding to the other finders, and adds the actions to the end of the module's execution."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in NAMESPACES:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.origin:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in list(_actions):
            action(module.__name__)
