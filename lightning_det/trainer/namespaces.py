"""Serves `pytorch_lightning` and `lightning.pytorch` alike, although they share no class."""

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning_det.namespaces import imported_namespaces, when_imported

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


@cache
def in_namespace(namespace: str, path: str) -> Any:
    """The object at a dotted path such as `callbacks.Timer`."""
    module, _, name = f".{path}".rpartition(".")
    return getattr(importlib.import_module(namespace + module), name)


def in_every_namespace(*paths: str) -> tuple[Any, ...]:
    """Of those that the user has imported by now."""
    return tuple(in_namespace(namespace, path) for namespace in imported_namespaces() for path in paths)


def in_namespace_of(trainer: "Trainer", path: str) -> Any:
    built_by = (name for name in imported_namespaces() if isinstance(trainer, in_namespace(name, "Trainer")))
    return in_namespace(next(built_by), path)


def is_a(value: object, *paths: str) -> bool:
    return isinstance(value, in_every_namespace(*paths))


def is_lightnings(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("lightning", "pytorch_lightning")


class _Root:
    """Python lets a class change its bases only while the first keeps its memory layout, which `object` would not."""


def base_in_every_namespace(path: str) -> Any:
    """A class that inherits from each namespace's class at `path`, from the moment that namespace is imported."""
    base = type(path.rpartition(".")[2], (_Root,), {})

    def inherit(namespace: str) -> None:
        base.__bases__ = (*base.__bases__, in_namespace(namespace, path))

    when_imported(inherit)
    return base
