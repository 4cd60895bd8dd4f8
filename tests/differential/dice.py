"""A program's `Randomness`, brought to life. Draws are so wide that two are equal only for a reason."""

import random

import numpy as np
import torch
from torch.utils.data import get_worker_info

_WIDTH = 2**62
_MAKE = {
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "numpy": np.random.default_rng,
    "python": random.Random,
}
SEED_GLOBAL = {"torch": torch.manual_seed, "numpy": np.random.seed, "python": random.seed}


def draw(library, generator=None):
    if library == "torch":
        # Mirrored, since torch and NumPy make the same numbers from the same seed.
        return _WIDTH - int(torch.randint(_WIDTH, (), generator=generator))
    if library == "numpy":
        return int(generator.integers(_WIDTH) if generator else np.random.randint(_WIDTH, dtype=np.int64))
    return (generator or random).getrandbits(62)


def mix(*parts):
    """A seed that, unlike a sum, is equal only for equal parts."""
    return random.Random(repr(parts)).getrandbits(32)


class Dice:
    def __init__(self, randomness, salt, rank):
        self.library, self.home, self.seeded_by = randomness.library, randomness.home, randomness.seed
        self.salt, self.rank, self.passes = salt, rank, 0
        self.generator = None
        if self.home.startswith("held"):
            self._make()

    def _seed(self):
        if self.seeded_by == "global draw":
            return mix(draw(self.library))
        worker = get_worker_info()
        parts = {"constant": 0, "rank": self.rank, "pass": self.passes}
        parts |= {"worker": worker and worker.id, "worker_info.seed": worker and worker.seed}
        return mix(self.salt, *(parts[name] for name in self.seeded_by.split(" and ")))

    def _make(self):
        self.generator = _MAKE[self.library](self._seed())

    def _seed_again(self):
        if self.home.startswith("global"):
            SEED_GLOBAL[self.library](self._seed())
        else:
            self._make()

    def start_worker(self):
        if self.home.endswith("worker_init_fn"):
            self._seed_again()

    def start_pass(self):
        self.passes += 1
        if self.home.endswith("each pass"):
            self._seed_again()

    def roll(self):
        if self.home == "lazy" and self.generator is None:
            self._make()
        return draw(self.library, self.generator)
