"""The seeds that a run derives its keys from, and how its ranks' generators relate."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lightning_det.compat.keys import rules_of
from lightning_det.core.entry import Entry, RankEntry, SeedingState, any_rank_in
from lightning_det.data.given_seeds import seeds_beside_torchs
from lightning_det.data.keying import Seeds
from lightning_det.data.later_fits import advance_rngs_after_run, key_of_this_run
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.objects.keys import derive
from lightning_det.objects.rngs import digest, global_rngs, mix_in, skip_one
from lightning_det.ranks.group import Ranks


class Seeding:
    def __init__(self, declared: Callable[[], int | None], ranks: Ranks, data_rank: int, device: torch.device) -> None:
        """`declared` gives what the host's function for seeding was told. Tensor-parallel peers share `data_rank`."""
        self._declared = declared
        self._ranks = ranks
        self._is_settled = False  # whether it is known for good which rngs differ by rank
        self._has_keyed = False  # whether a pass has used the keys, which a later fit then must not use again
        self._has_read_for_good = False
        self._has_new_seed = False
        self._before_split: dict[str, int] | None = None  # digests of the global rngs, before `per_rank_streams`
        self._streams_lack_new_seed = False
        self.seeds = self._given(data_rank, device)
        self.seeds = replace(self.seeds, fit=ranks.broadcast(key_of_this_run()))
        self._first_seed = self.seeds.shared  # before any hook has given another

    def _given(self, data_rank: int, device: torch.device) -> Seeds:
        """The run's seed is torch's, as the script may have given it another after the host's."""
        seed = torch.initial_seed()
        declared = self._declared()
        shared, beside = self._ranks.broadcast((seed, seeds_beside_torchs()))
        return Seeds(shared, seed if seed == declared else shared, data_rank, device, beside=beside)

    def read_again(self) -> None:
        """Called on all ranks before the first use of a key, since the hooks that set a run up may seed too."""
        if self._has_read_for_good:
            return
        self._has_read_for_good = True
        earlier = self.seeds
        given = self._given(earlier.data_rank, earlier.device)
        fit = earlier.fit if given.shared == earlier.shared else self._ranks.broadcast(key_of_this_run())
        self.seeds = replace(given, fit=fit)

    @property
    def seems_unseeded(self) -> bool:
        """A generator that nobody seeded starts from 64 random bits."""
        return self.seeds.shared >= 2**32

    def take_from_checkpoint(self, entry: Entry, own: RankEntry | None) -> Seeds | None:
        """Takes the checkpoint's seeds. Returns this job's own, if the script has given it others."""
        self.read_again()
        given = self.seeds
        state = (own or any_rank_in(entry))["now"]["seeding"]
        is_other = not self.seems_unseeded and given.shared not in (entry["seed"], state["first_seed"])
        self._first_seed = state["first_seed"]
        apart = state["apart"]
        if own:
            own_seed = own["seed"]
        else:  # new ranks that the user has seeded differently stay different
            own_seed = entry["seed"] if given.own == given.shared else derive(entry["seed"], given.own)
            apart = {name: derive(key, self._ranks.rank) for name, key in apart.items()}
        self.seeds = replace(
            given,
            shared=entry["seed"],
            own=own_seed,
            version=entry["formats"]["keys"],
            rules=rules_of(entry["formats"]["keys"]),
            fit=state["fit"],
            beside=state["beside"],
            branch=state["branch"],
            apart=apart,
        )
        self._is_settled = state["is_settled"]
        return given if is_other else None

    def begin_branch(self, given: Seeds) -> None:
        """From here on, the keys come from the seeds that this job was given."""
        self._has_new_seed = True
        self._first_seed = given.shared
        branch = derive("branch", given.shared)
        self.seeds = replace(self.seeds, shared=given.shared, own=given.own, beside=given.beside, branch=branch)

    def seeds_of_new_branch(self) -> Seeds | None:
        """The seeds to mix into restored rngs, where a branch has begun with a new one."""
        return self.seeds if self._has_new_seed else None

    def pass_new_seed_to_streams(self) -> None:
        """Streams get the new seed with their next pass. Ranks that split a stream must end this one with the old."""
        if self._before_split:
            self._before_split = {name: derive(key, self.seeds.branch) for name, key in self._before_split.items()}
        self._streams_lack_new_seed = True

    def digests(self) -> dict[str, int]:
        return {name: digest(rng) for name, rng in global_rngs(self.seeds.device).items()}

    def compare_ranks(self, others: dict[str, int], *, for_good: bool) -> None:
        """Notes which global generators, and which `others`, the user has set apart by rank, however that was done."""
        self.read_again()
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
        if self._ranks.size == 1 or not self.seeds.rules.requests_can_seed_by_rank:
            return {}
        everyones = self._ranks.exchange((self.seeds.own, digests := self.digests()))
        alike = {name: key for name, key in digests.items() if name not in self.seeds.apart}
        if len({seed for seed, _ in everyones}) > 1:
            return {}
        return {name: key for name, key in alike.items() if any(key != each.get(name) for _, each in everyones)}

    def keep_unsplit_rngs(self) -> None:
        """The model's generators are about to be set apart by rank, which the data's must not follow."""
        self._before_split = self._before_split or self.digests()

    def keys_for_streams(self, epoch: int) -> dict[str, int]:
        """Taken from the global generators, so that they are equal wherever those are, and nowhere else."""
        if self._before_split:
            return {name: derive(key, epoch) for name, key in self._before_split.items()}
        keys = self.digests()
        for rng in global_rngs(self.seeds.device).values():
            skip_one(rng)
        return keys

    def open_pass(self, group: LoaderGroup, epoch: int) -> None:
        """Called on all ranks, for the training loaders."""
        keys = group.surroundings.rng_keys.keys
        self.compare_ranks({name: keys[name] for name in keys if name.endswith("].generator")}, for_good=True)
        if group.is_between_passes:
            self.end_pass(group)
        if group.is_between_passes and self._streams_lack_new_seed:
            self._streams_lack_new_seed = False
            for rng in {id(item): item for item in group.rngs_of_streams().values()}.values():
                mix_in(rng, self.seeds.branch)
        group.open(epoch, lambda: self.keys_for_streams(epoch))

    def end_pass(self, group: LoaderGroup) -> None:
        """What streams have done to their copies of the global generators reaches the generators themselves.

        Otherwise ranks that a stream has set apart, as by one seed for each, would draw alike in the next pass.
        """
        if self._ranks.size == 1 or not self.seeds.rules.streams_can_seed_by_rank:
            return
        for loader in group.streams:
            for name, key in loader.take_global_rng_digests().items():
                mix_in(global_rngs(self.seeds.device)[name], key)
                if self._before_split:
                    self._before_split = self._before_split | {name: derive(self._before_split[name], key)}

    def validation_keys(self, moment: int, *, per_rank: bool) -> dict[str, int]:
        """Gives the key of each global generator, and with "" the one for all others."""
        seeds = self.seeds
        key = seeds.of_this_fit(derive("validation", seeds.own, seeds.data_rank if per_rank else 0, moment))
        keys = seeds.by_name(global_rngs(seeds.device), key)
        if torch.initial_seed() != seeds.own:  # a hook has given a seed, which may be another on each rank
            keys |= {name: derive(keys[name], torch.initial_seed()) for name in keys.keys() - {"python", "numpy"}}
        return keys | {"": key}

    def state_dict(self) -> SeedingState:
        return {
            "first_seed": self._first_seed,
            "fit": self.seeds.fit,
            "beside": dict(self.seeds.beside),
            "branch": self.seeds.branch,
            "apart": dict(self.seeds.apart),
            "is_settled": self._is_settled,
            "before_split": self._before_split,
            "streams_lack_new_seed": self._streams_lack_new_seed,
        }

    def load_state_dict(self, state: SeedingState) -> None:
        """`take_from_checkpoint` has taken the seeds already, since the host builds its loaders with them."""
        self._before_split = state["before_split"]
        self._streams_lack_new_seed = state["streams_lack_new_seed"]
        self._has_keyed = True

    def close(self) -> None:
        if self._has_keyed:
            self._has_keyed = False
            advance_rngs_after_run()
