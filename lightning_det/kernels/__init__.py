"""Deterministic operators for those that PyTorch refuses, lets vary or runs slowly. See ``docs/kernels.md``."""

from lightning_det.kernels.arithmetic import LATEST_ARITHMETIC, arithmetic_in_force, select_arithmetic
from lightning_det.kernels.coverage import uncovered_dropout
from lightning_det.kernels.switches import Switches, explain_refusal

__all__ = [
    "LATEST_ARITHMETIC",
    "Switches",
    "arithmetic_in_force",
    "explain_refusal",
    "select_arithmetic",
    "uncovered_dropout",
]
