"""The seeds that a run derives its keys from."""

from dataclasses import replace
from typing import Any

import torch

from lightning_det.data.keying import Seeds
from lightning_det.objects.keys import derive
from lightning_det.ranks.group import Ranks


class Seeding:
    def __init__(self, declared: int | None, ranks: Ranks, data_rank: int, device: torch.device) -> None:
        """`declared` is this rank's seed, where the user has told the host. Tensor-parallel peers share `data_rank`."""
        shared = ranks.broadcast(torch.initial_seed() if declared is None else declared)
        self.seeds = Seeds(shared, shared if declared is None else declared, data_rank, device)

    @property
    def seems_unseeded(self) -> bool:
        """A generator that nobody seeded starts from 64 random bits."""
        return self.seeds.shared >= 2**32

    def adopt(self, entry: dict[str, Any], own: dict[str, Any] | None) -> None:
        """The checkpoint's seed wins. New ranks that the user seeded differently stay different."""
        alike = self.seeds.own == self.seeds.shared
        own_seed = own["seed"] if own else entry["seed"] if alike else derive(entry["seed"], self.seeds.own)
        self.seeds = replace(self.seeds, shared=entry["seed"], own=own_seed)

    def note_split(self) -> None:
        pass

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def validation_key(self, *, per_rank: bool) -> int:
        return derive("validation", self.seeds.own, self.seeds.data_rank if per_rank else 0)
