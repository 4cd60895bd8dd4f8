"""Bit-for-bit resumable training for PyTorch Lightning, with proof."""

from lightning_det.callback import Deterministic
from lightning_det.fingerprint import fingerprint
from lightning_det.ledger.report import DivergenceError
from lightning_det.mode import deterministic_mode
from lightning_det.strategies import DeterministicMixin

__all__ = ["Deterministic", "DeterministicMixin", "DivergenceError", "deterministic_mode", "fingerprint"]
