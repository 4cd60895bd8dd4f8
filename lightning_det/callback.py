"""Where release 0.1.0 defined the callback. Pickles and saved configurations name this module."""

from lightning_det.trainer.callback import Deterministic

__all__ = ["Deterministic"]
