"""A lane: a separate sequence of random draws, for a sampler or a stream, on generators that others use too.

While the lane runs, the generators have the lane's states. Afterwards they get their owner's states back.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from lightning_det.objects.rngs import HOST_RNGS, STAND_INS, Rngs, digest, get_state, seed, set_state

# A DataLoader draws its workers' seed, and its sampler may draw one more.
_DRAWS_OF_A_START = 2


class Lane:
    def __init__(self, rngs: Rngs, keys: Mapping[str, int]) -> None:
        self.rngs = {name: rng for name, rng in rngs.items() if name in keys}
        self._keys = keys
        self._states: dict[str, Any] = {}
        self._owners_states: dict[str, Any] = {}
        self._seeded: dict[str, int] = {}
        self._kept: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        self._owners_states = {name: get_state(rng) for name, rng in self.rngs.items()}
        for name, rng in self.rngs.items():
            if name in self._states:
                set_state(rng, self._states[name])
            else:
                seed(rng, self._keys[name])
                self._seeded[name] = digest(rng)
        try:
            yield
        finally:
            self._states = {name: get_state(rng) for name, rng in self.rngs.items()}
            for name, rng in self.rngs.items():
                set_state(rng, self._owners_states[name])

    def drawn_from(self) -> Rngs:
        """The generators that the lane has drawn from. Call this while the lane runs."""
        return {name: item for name, item in self.rngs.items() if digest(item) != self._seeded[name]}

    def used_on_host(self) -> Rngs:
        """The global CPU generators in `drawn_from`, but not torch's if it has only started a loader."""
        drawn = {name: item for name, item in self.drawn_from().items() if item is HOST_RNGS.get(name)}
        return {name: item for name, item in drawn.items() if name != "torch" or not self._only_started_a_loader()}

    def keep(self, names: Iterable[str], *, stand_ins: bool) -> None:
        """Leaves the lane's states in these global CPU generators until `release`, for a stream's own threads.

        With `stand_ins`, the owner's states go into copies, which are saved and compared in place of the generators.
        """
        for name in names:
            rng = self.rngs.pop(name)
            if stand_ins:
                STAND_INS[name] = rng.clone_state() if name == "torch" else copy.deepcopy(rng)
                set_state(STAND_INS[name], self._owners_states[name])
                self._kept.append(name)

    def _only_started_a_loader(self) -> bool:
        now = digest(torch.default_generator)
        fresh = torch.Generator().manual_seed(self._keys["torch"])
        draws = (
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=fresh) for _ in range(_DRAWS_OF_A_START)
        )
        return any(digest(fresh) == now for _ in draws)

    def release(self) -> None:
        while self._kept:
            name = self._kept.pop()
            set_state(HOST_RNGS[name], get_state(STAND_INS.pop(name)))
