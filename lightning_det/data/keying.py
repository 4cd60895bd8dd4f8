"""The keys that one pass over a map-style loader runs under."""

from collections.abc import Iterable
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
    fit: int = 0  # tells a later fit in one process from the first
    apart: dict[str, int] = field(default_factory=dict, compare=False)  # digests of generators that differ by rank

    def of_this_fit(self, key: int) -> int:
        return derive(key, self.fit) if self.fit else key

    def by_name(self, names: Iterable[str], key: int) -> dict[str, int]:
        """Subkeys for the global generators, which differ between ranks where the generators do."""
        return {name: derive(key, name, *[self.apart[name]] if name in self.apart else ()) for name in names}


@dataclass(frozen=True)
class PassKeys:
    """`moment` stands for the epoch and the pass. The two identities stand for the loader."""

    seeds: Seeds
    number: int
    order_identity: int
    batch_identity: int
    moment: int
    private: dict[str, int]

    def global_generators(self) -> Generators:
        # Reading the CUDA generator in a forked worker would crash it.
        return HOST_GENERATORS if get_worker_info() else global_generators(self.seeds.device)

    def order(self, names: Iterable[str], *, sliced_by_rank: bool) -> dict[str, int]:
        """Has no rank in it, since ranks slice one shared permutation."""
        seeds = self.seeds
        key = seeds.of_this_fit(
            derive("order", seeds.shared if sliced_by_rank else seeds.own, self.order_identity, self.moment)
        )
        return {name: derive(key, name) for name in names} if sliced_by_rank else seeds.by_name(names, key)

    def augmentation(self, batch: int) -> int:
        seeds = self.seeds
        return seeds.of_this_fit(
            derive("batch", seeds.shared, self.batch_identity, self.moment, seeds.data_rank, batch)
        )

    def workers(self, *, persistent: bool) -> int:
        """Persistent workers keep their seed, so it must not depend on the epoch in which they were started."""
        moment = 0 if persistent else self.moment
        return self.seeds.of_this_fit(derive("workers", self.seeds.own, self.batch_identity, moment))

    def of_private(self, name: str) -> int:
        """A generator made in a worker or on first use has no initial state to go by, only its name and its loader."""
        if name in self.private:
            return derive(self.private[name], self.moment)
        loader = [self.number] if self.number and self.seeds.version > 1 else []
        return derive(self.seeds.of_this_fit(derive(self.seeds.shared, name, *loader)), self.moment)
