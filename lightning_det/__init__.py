"""Bit-for-bit resumable training for PyTorch Lightning, with proof."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_det.namespaces import when_imported

if TYPE_CHECKING:
    from lightning_det.fingerprint import fingerprint
    from lightning_det.ledger.report import DivergenceError
    from lightning_det.loop.interface import DeterministicLoop
    from lightning_det.mode import deterministic_mode
    from lightning_det.strategies import DeterministicMixin
    from lightning_det.trainer.callback import Deterministic

__all__ = [
    "Deterministic",
    "DeterministicLoop",
    "DeterministicMixin",
    "DivergenceError",
    "deterministic_mode",
    "fingerprint",
]

_HOMES = {
    "Deterministic": "trainer.callback",
    "DeterministicLoop": "loop.interface",
    "DeterministicMixin": "strategies",
    "DivergenceError": "ledger.report",
    "deterministic_mode": "mode",
    "fingerprint": "fingerprint",
}


class _Package(ModuleType):
    """Imports a public name when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `fingerprint` would put it in the function's place.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


def _register_strategies(namespace: str) -> None:
    importlib.import_module(f"{__name__}.strategies.{namespace.partition('.')[0]}")


sys.modules[__name__].__class__ = _Package
when_imported(_register_strategies)
