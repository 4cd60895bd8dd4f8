"""The keys that one pass over a map-style loader runs under."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils.data import get_worker_info

from lightning_det.objects.keys import KEY_VERSION, derive
from lightning_det.objects.rngs import HOST_RNGS, Rngs, global_rngs


@dataclass(frozen=True)
class KeyRules:
    """The choices in which versions of the keys differ. `compat/keys.py` turns some off for an older run."""

    # A generator that is made in a worker or on first use has its loader's number in its key.
    late_rngs_differ_by_loader: bool = True
    # A generator that a sampler makes on first use is saved with the sampler, and is not reseeded in each pass.
    late_sampler_rngs_are_unkeyed: bool = True
    # A generator that takes another's place on first use, as in a new process, is keyed like one that is new.
    remade_rngs_are_keyed: bool = True
    # Loaders that share one `generator=` object get different orders, as they do without this package.
    shared_rng_gives_separate_orders: bool = True
    # `val_dataloader()` runs under another key than `train_dataloader()`.
    val_request_has_own_key: bool = True
    # If one of those hooks seeds each rank differently, the ranks still draw differently after it.
    requests_can_seed_by_rank: bool = True
    # If a stream seeds each rank differently, the ranks still draw differently after its pass.
    streams_can_seed_by_rank: bool = True
    # The user's generators in the training data are keyed by the passes since their seeding, and not by the epoch.
    training_rngs_count_passes: bool = True


@dataclass(frozen=True)
class Seeds:
    """All that a run's keys are derived from."""

    shared: int  # rank 0's seed
    own: int  # this rank's seed, which differs only if the user seeded each rank differently
    data_rank: int
    device: torch.device
    version: int = KEY_VERSION  # only to be stored: `rules` says what it means
    rules: KeyRules = KeyRules()
    fit: int = 0  # tells a later fit in one process from the first
    beside: dict[str, int] = field(default_factory=dict)  # digests of rank 0's Python and NumPy generators
    branch: int = 0  # derived from the new seed, if a branch has begun with one
    apart: dict[str, int] = field(default_factory=dict, compare=False)  # digests of generators that differ by rank

    def of_this_fit(self, key: int) -> int:
        return derive(key, self.fit) if self.fit else key

    def by_name(self, names: Iterable[str], key: int, *, per_rank: bool = True) -> dict[str, int]:
        """Subkeys for the global generators. With `per_rank`, they differ between ranks where the generators do."""
        tables = (self.apart, self.beside) if per_rank else (self.beside,)
        return {name: derive(key, name, *(table[name] for table in tables if name in table)) for name in names}


@dataclass(frozen=True)
class PassKeys:
    """Derives the keys of one pass over one loader."""

    seeds: Seeds
    number: int  # the loader's
    order_identity: int  # equal for loaders that are to share their order
    batch_identity: int  # equal for loaders that are to share their augmentation
    moment: int  # derived from the stage, the epoch and the pass
    private: dict[str, int]  # the keys of the user's own generators
    # These replace `moment` for a generator that the user has seeded since the run began.
    private_moments: dict[str, int] = field(default_factory=dict)
    global_moments: dict[str, int] = field(default_factory=dict)
    # Workers that are seeded from `generator=` take nothing from the main process's global generators.
    has_own_worker_seed: bool = False

    def global_rngs(self) -> Rngs:
        # Reading the CUDA generator in a forked worker would crash it.
        return HOST_RNGS if get_worker_info() else global_rngs(self.seeds.device)

    def order(self, names: Iterable[str], *, sliced_by_rank: bool) -> dict[str, int]:
        """The keys of the samplers' draws. They have no rank in them, since ranks slice one shared permutation."""
        seeds = self.seeds
        if sliced_by_rank:
            key = seeds.of_this_fit(derive("order", seeds.shared, self.order_identity, self.moment))
            return seeds.by_name(names, key, per_rank=False)
        key_at = partial(derive, "order", seeds.own, self.order_identity)
        return self._subkeys(names, key_at, self.global_moments, per_rank=True)

    def augmentation(self, names: Iterable[str], batch: int) -> dict[str, int]:
        seeds = self.seeds

        def key_at(moment: int) -> int:
            return derive("batch", seeds.shared, self.batch_identity, moment, seeds.data_rank, batch)

        seeded = {} if self.has_own_worker_seed else self.global_moments
        return self._subkeys(names, key_at, seeded, per_rank=False)

    def _subkeys(
        self, names: Iterable[str], key_at: Callable[[int], int], seeded: dict[str, int], *, per_rank: bool
    ) -> dict[str, int]:
        """`seeded` has the moments of the generators that the user has seeded."""
        seeds = self.seeds
        subkeys = seeds.by_name(names, seeds.of_this_fit(key_at(self.moment)), per_rank=per_rank)
        return subkeys | {name: derive(key_at(moment), name) for name, moment in seeded.items()}

    def workers(self, *, persistent: bool) -> int:
        """The workers' seed. Persistent ones keep theirs, so it must not depend on the epoch that started them."""
        moment = 0 if persistent else self.moment
        return self.seeds.of_this_fit(derive("workers", self.seeds.own, self.batch_identity, moment))

    def of_private(self, name: str) -> int:
        """The key of a user's generator. One that is made in a worker or on first use is keyed by name and loader."""
        if name in self.private:
            key = derive(self.private[name], self.private_moments.get(name, self.moment))
            return derive(key, self.seeds.branch) if self.seeds.branch else key
        loader = [self.number] if self.number and self.seeds.rules.late_rngs_differ_by_loader else []
        return derive(self.seeds.of_this_fit(derive(self.seeds.shared, name, *loader)), self.moment)
