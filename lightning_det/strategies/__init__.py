"""Strategies that bring their own `Deterministic` callback. Importing this registers their names.

Lightning's two namespaces reject each other's strategies, so the classes are in one module for each:
`lightning_det.strategies.pytorch_lightning` and `lightning_det.strategies.lightning`.
"""

import importlib

from lightning_det.namespaces import NAMESPACES
from lightning_det.strategies.mixin import DeterministicMixin

__all__ = ["DeterministicMixin"]

for _namespace in NAMESPACES:
    importlib.import_module(f"{__name__}.{_namespace.partition('.')[0]}")
