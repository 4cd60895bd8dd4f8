"""The order of the keys in the optimizers' state, which fingerprints follow and a sharded checkpoint loses."""

from typing import Any

from lightning_det.ledger.tensors import Tensors, local_optimizer


class OptimizerKeys:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def _states(self) -> list[list[dict[Any, Any]]]:
        """By optimizer. Some keep other things beside the parameters' tables."""
        tables = (local_optimizer(optimizer).state.values() for optimizer in self._tensors.optimizers())
        return [[state for state in table if isinstance(state, dict)] for table in tables]

    def state_dict(self) -> list[list[tuple[str, ...]]]:
        return [sorted({tuple(map(str, state)) for state in states}) for states in self._states()]

    def load_state_dict(self, state: list[list[tuple[str, ...]]]) -> None:
        for states, orders in zip(self._states(), state, strict=False):
            by_keys = {frozenset(order): order for order in orders}
            for table in (table for table in states if tuple(table) not in orders):
                for key in by_keys.get(frozenset(table), ()):
                    table[key] = table.pop(key)
