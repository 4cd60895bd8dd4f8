"""Serves `pytorch_lightning` and `lightning.pytorch` alike, although they share no class."""

import importlib
import importlib.util
from functools import cache
from typing import Any

NAMESPACES = ("pytorch_lightning", *(["lightning.pytorch"] if importlib.util.find_spec("lightning") else []))


@cache
def in_every_namespace(path: str) -> tuple[Any, ...]:
    """The object at a dotted path such as `callbacks.Timer`, once for each installed namespace."""
    module, _, name = f".{path}".rpartition(".")
    return tuple(getattr(importlib.import_module(namespace + module), name) for namespace in NAMESPACES)


def in_namespace_of(trainer: Any, path: str) -> Any:
    """The object at a dotted path, from the namespace that built `trainer`."""
    pairs = zip(in_every_namespace("Trainer"), in_every_namespace(path), strict=True)
    return next(found for trainer_class, found in pairs if isinstance(trainer, trainer_class))
