"""The seeds that a run derives its keys from, and how its ranks' generators relate."""

from dataclasses import replace
from typing import Any

import torch

from lightning_det.data.keying import Seeds
from lightning_det.data.later_fits import key_of_this_run, note_end_of_run
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.objects.generators import digest, global_generators, skip_one
from lightning_det.objects.keys import derive
from lightning_det.ranks.group import Ranks


class Seeding:
    def __init__(self, declared: int | None, ranks: Ranks, data_rank: int, device: torch.device) -> None:
        """`declared` is this rank's seed, where the user has told the host. Tensor-parallel peers share `data_rank`."""
        self._ranks = ranks
        shared, fit = ranks.broadcast((torch.initial_seed() if declared is None else declared, key_of_this_run()))
        self.seeds = Seeds(shared, shared if declared is None else declared, data_rank, device, fit=fit)
        self._is_settled = self._has_keyed = False
        self._before_split: dict[str, int] | None = None

    @property
    def seems_unseeded(self) -> bool:
        """A generator that nobody seeded starts from 64 random bits."""
        return self.seeds.shared >= 2**32

    def adopt(self, entry: dict[str, Any], own: dict[str, Any] | None) -> None:
        """The checkpoint's seed wins. New ranks that the user seeded differently stay different."""
        alike = self.seeds.own == self.seeds.shared
        own_seed = own["seed"] if own else entry["seed"] if alike else derive(entry["seed"], self.seeds.own)
        self.seeds = replace(self.seeds, shared=entry["seed"], own=own_seed, version=entry["formats"]["keys"], fit=0)
        state = (own or next(filter(None, entry["ranks"])))["now"].get("seeding")
        if state and not own:
            state = state | {"apart": {name: derive(key, self._ranks.rank) for name, key in state["apart"].items()}}
        self.seeds = replace(self.seeds, fit=state["fit"], apart=state["apart"]) if state else self.seeds
        self._is_settled = state["is_settled"] if state else True

    def digests(self) -> dict[str, int]:
        return {name: digest(generator) for name, generator in global_generators(self.seeds.device).items()}

    def compare_ranks(self, others: dict[str, int], *, for_good: bool) -> None:
        """Notes which global generators, and which `others`, the user has set apart by rank, however that was done."""
        if self._ranks.size > 1 and not self._is_settled:
            digests = (self._before_split or self.digests()) | others
            everyones = self._ranks.exchange((self.seeds.own, digests))
            # Where each rank has a seed of its own, the keys are apart already.
            compared = digests if len({seed for seed, _ in everyones}) == 1 else others
            apart = {name: key for name, key in compared.items() if any(key != each.get(name) for _, each in everyones)}
            self.seeds = replace(self.seeds, apart=apart)
        self._is_settled |= for_good
        self._has_keyed |= for_good

    def set_apart_by_hook(self) -> dict[str, int]:
        """At the end of a hook that ran under keys: the digests of generators that it has left unlike by rank."""
        if self._ranks.size == 1 or self.seeds.version == 1:
            return {}
        everyones = self._ranks.exchange((self.seeds.own, digests := self.digests()))
        alike = {name: key for name, key in digests.items() if name not in self.seeds.apart}
        if len({seed for seed, _ in everyones}) > 1:
            return {}
        return {name: key for name, key in alike.items() if any(key != each.get(name) for _, each in everyones)}

    def note_split(self) -> None:
        """The model's generators are about to be set apart by rank, which the data's must not follow."""
        self._before_split = self._before_split or self.digests()

    def keys_for_streams(self, epoch: int) -> dict[str, int]:
        """Taken from the global generators, so that they are equal wherever those are, and nowhere else."""
        if self._before_split:
            return {name: derive(key, epoch) for name, key in self._before_split.items()}
        keys = self.digests()
        for generator in global_generators(self.seeds.device).values():
            skip_one(generator)
        return keys

    def open_pass(self, group: LoaderGroup, epoch: int) -> None:
        """Called on all ranks, for the training loaders."""
        keys = group.surroundings.generator_keys.keys
        self.compare_ranks({name: keys[name] for name in keys if name.endswith("].generator")}, for_good=True)
        group.open(epoch, lambda: self.keys_for_streams(epoch))

    def validation_key(self, *, per_rank: bool) -> dict[str, int]:
        """Gives the key of each global generator, and with "" the one for all others."""
        key = self.seeds.of_this_fit(derive("validation", self.seeds.own, self.seeds.data_rank if per_rank else 0))
        return self.seeds.by_name(global_generators(self.seeds.device), key) | {"": key}

    def state_dict(self) -> dict[str, Any]:
        fit, apart = self.seeds.fit, dict(self.seeds.apart)
        return {"fit": fit, "apart": apart, "is_settled": self._is_settled, "before_split": self._before_split}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`adopt` has taken what the requests for the loaders needed earlier."""
        self._before_split, self._has_keyed = state["before_split"], True

    def close(self) -> None:
        if self._has_keyed:
            self._has_keyed = False
            note_end_of_run()
