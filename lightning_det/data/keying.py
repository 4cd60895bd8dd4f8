"""The keys that one pass over one loader runs under."""

from dataclasses import dataclass, field

import torch
from torch.utils.data import get_worker_info

from lightning_det.objects.generators import HOST_GENERATORS, Generators, global_generators
from lightning_det.objects.keys import KEY_VERSION, derive


@dataclass(frozen=True)
class Seeds:
    shared: int  # rank 0's
    own: int  # differs only where the user seeded each rank differently
    data_rank: int
    device: torch.device
    version: int = KEY_VERSION


@dataclass(frozen=True)
class PassKeys:
    """`moment` stands for the epoch and the pass. Equal loaders that the user paired have equal `loader`."""

    seeds: Seeds
    loader: int
    moment: int
    private: dict[str, int] = field(default_factory=dict)

    def global_generators(self) -> Generators:
        # Reading the CUDA generator in a forked worker would crash it.
        return HOST_GENERATORS if get_worker_info() else global_generators(self.seeds.device)

    def order(self, *, sliced_by_rank: bool = False) -> int:
        """Has no rank in it, since ranks slice one shared permutation."""
        return derive("order", self.seeds.shared if sliced_by_rank else self.seeds.own, self.loader, self.moment)

    def augmentation(self, *batch: int) -> int:
        return derive("batch", self.seeds.shared, self.loader, self.moment, self.seeds.data_rank, *batch)

    def of_private(self, name: str) -> int:
        """A generator made in a worker or on first use has no initial state to go by, only its name."""
        return derive(self.private.get(name, derive(self.seeds.shared, name)), self.moment)
