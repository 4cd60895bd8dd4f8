"""Strategies that bring their own `Deterministic` callback.

Lightning's two namespaces reject each other's strategies, so the classes are in one module for each:
`lightning_det.strategies.pytorch_lightning` and `lightning_det.strategies.lightning`. The package imports each, and so
registers its names, as soon as the user has imported its namespace.
"""

from lightning_det.strategies.mixin import DeterministicMixin

__all__ = ["DeterministicMixin"]
