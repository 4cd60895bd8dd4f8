"""The one protocol of saved state."""

from typing import Any, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Any:
        """Plain data, as `objects/plain.py` defines it, that later steps leave unchanged."""

    def load_state_dict(self, state: Any) -> None:
        """Called in a new process, once the host has restored the weights and the optimizers."""
