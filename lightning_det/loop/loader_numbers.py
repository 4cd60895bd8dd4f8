"""Tells the script's loaders apart, so that each goes on from where its own last pass has left it."""

from typing import Any

from lightning_det.loop.variables import Variables
from lightning_det.loop.wrapped_loaders import lasting_parts_of


class LoaderNumbers:
    """A loader has the number of its place in the epoch. Others that take turns with it there count down from -1."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._by_name: dict[str, int] = {}

    def number_of(self, loader: Any, place: int) -> int:
        """Loaders that share a stream or a sampler count as one."""
        names = list(filter(None, map(self._variables.name_of, lasting_parts_of(loader))))
        if not names:
            return place
        # A name that this process lacks has been changed since the save.
        taken = {number for name, number in self._by_name.items() if name in self._variables.names}
        free = min([0, *self._by_name.values()]) - 1 if place in taken else place
        number = next((self._by_name[name] for name in names if name in self._by_name), free)
        self._by_name |= dict.fromkeys(names, number)
        return number

    def state_dict(self) -> dict[str, int]:
        return dict(self._by_name)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._by_name = state | self._by_name
