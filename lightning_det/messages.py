"""What a run says to its user."""

import warnings
from typing import Any

from lightning_det.namespaces import in_namespace_of


class Messages:
    """Speaks on rank 0 unless a matter concerns this rank alone, and never says a thing twice."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._said: set[str] = set()

    def inform(self, text: str) -> None:
        in_namespace_of(self._trainer, "utilities.rank_zero_info")(f"lightning_det: {text}")

    def warn(self, text: str, *, any_rank: bool = False) -> None:
        if text not in self._said and (any_rank or self._trainer.is_global_zero):
            self._said.add(text)
            warnings.warn(f"lightning_det: {text}", stacklevel=2)
