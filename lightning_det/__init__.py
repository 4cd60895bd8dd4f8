"""Bit-for-bit resumable training for PyTorch Lightning, with proof."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_det.namespaces import when_imported

if TYPE_CHECKING:
    from lightning_det.hashing import fingerprint
    from lightning_det.ledger.report import DivergenceError
    from lightning_det.loop.interface import DeterministicLoop
    from lightning_det.mode import deterministic_mode
    from lightning_det.strategies import DeterministicMixin
    from lightning_det.trainer.callback import Deterministic
    from lightning_det.transformers.interface import attach

    __version__: str

__all__ = [
    "Deterministic",
    "DeterministicLoop",
    "DeterministicMixin",
    "DivergenceError",
    "attach",
    "deterministic_mode",
    "fingerprint",
]

_HOMES = {
    "Deterministic": "trainer.callback",
    "DeterministicLoop": "loop.interface",
    "DeterministicMixin": "strategies",
    "DivergenceError": "ledger.report",
    "attach": "transformers.interface",
    "deterministic_mode": "mode",
    "fingerprint": "hashing",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, so that importing the package does not import torch."""
    if name == "__version__":
        return _installed_version()
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("lightning-det")
    except metadata.PackageNotFoundError:  # a checkout that is on the path but not installed
        return "0+unknown"


def _register_strategies(namespace: str) -> None:
    importlib.import_module(f"{__name__}.strategies.{namespace.partition('.')[0]}")


when_imported(_register_strategies)
