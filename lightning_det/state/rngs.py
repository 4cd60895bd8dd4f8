"""Model-side randomness: the global generators, and those held by the module, the data module and the callbacks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypedDict

import torch

from lightning_det.data.keying import Seeds
from lightning_det.ledger.tensors import Named
from lightning_det.objects import rngs
from lightning_det.objects.keys import derive
from lightning_det.objects.plain import packed_states, unpack
from lightning_det.objects.rng_keys import RngKeys
from lightning_det.objects.rngs import Rngs
from lightning_det.objects.search import RngSearch, Route, is_private_rng


def _resolved(paths: dict[str, Route]) -> Rngs:
    found = {}
    for name, path in paths.items():
        with suppress(AttributeError, LookupError, TypeError):  # its holder has been replaced
            if is_private_rng(rng := path.resolve()):
                found[name] = rng
    return found


class RngState(TypedDict):
    states: dict[str, Any]
    watched: list[str]  # the held rngs that each step's record covers
    keys: dict[str, int]  # that the held rngs have in validations


class ModelRngs:
    def __init__(
        self,
        roots: Callable[[], dict[str, Any]],
        of_streams: Callable[[], list[Any]],
        seeds_of_new_branch: Callable[[], Seeds | None],
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        """`roots` may hold rngs; the one named "" is the model. Those `of_streams` are never reseeded from here."""
        self._roots = roots
        self._of_streams = of_streams
        self._seeds_of_new_branch = seeds_of_new_branch
        self._device = device
        self._warn = warn
        self._search = RngSearch()
        self._watched: dict[str, Route] = {}
        self._validation_keys = RngKeys()

    @property
    def globals(self) -> Rngs:
        return rngs.global_rngs(self._device)

    @cached_property
    def _cuda_rng(self) -> Any:
        return self.globals.get("cuda")

    def _paths(self) -> dict[str, Route]:
        found = self._search.paths(self._roots())
        taken = self.globals
        return {f"self.{name}" if name in taken else name: path for name, path in found.items()}

    def held(self) -> Rngs:
        return _resolved(self._paths())

    def watch(self) -> None:
        """Searches for held generators, at moments that a resumed run shares with the whole one."""
        self._watched = self._paths()
        self._validation_keys.enrol(self.watched())

    def watched(self) -> Rngs:
        return _resolved(self._watched)

    def digests(self) -> Named:
        current = self.globals
        if self._watched:
            current |= self.watched()
        return tuple(current), list(map(rngs.digest, current.values()))

    def set_states(self, states: dict[str, Any]) -> None:
        live = self.globals | self.held()
        for name, packed in states.items():
            try:
                if name in live:
                    rngs.set_state(live[name], unpack(packed[2], torch.device("cpu")))
                elif packed[1] != "accelerator" or self._device.type != "cpu":
                    self._install(name, unpack(packed, self._device))
            except (RuntimeError, TypeError, ValueError, AttributeError):
                self._warn(
                    f"the checkpoint holds the random generator {name!r}, but this run has none of that name and "
                    "kind, so it is not restored. If the run still uses it, create it in __init__."
                )

    def _install(self, name: str, rng: Any) -> None:
        """For a generator that the module makes on first use, which has not happened yet in this process."""
        holder, _, attribute = name.removeprefix("self.").rpartition(".")
        module = self._roots()[""].get_submodule(holder)
        if not attribute.isidentifier() or getattr(module, attribute, None) is not None:
            raise AttributeError(name)
        setattr(module, attribute, rng)

    def state_dict(self) -> RngState:
        return {
            "states": packed_states(self.globals | self.held()),
            "watched": list(self._watched),
            "keys": dict(self._validation_keys.keys),
        }

    def load_state_dict(self, state: RngState) -> None:
        self.set_states(state["states"])
        self._watched = {name: path for name, path in self._paths().items() if name in state["watched"]}
        self._validation_keys.load(state["keys"], {})
        if seeds := self._seeds_of_new_branch():
            self._mix_in(seeds)

    def renew_rnn_dropout(self) -> None:
        """cuDNN keeps an RNN's dropout state out of reach, but derives it anew once the CUDA generator is set."""
        if (rng := self._cuda_rng) is not None:
            rng.set_offset(rng.get_offset())

    def split_by_rank(self, data_rank: int, shared_with_data: list[Any]) -> None:
        """Generators that shape the data stay alike, since the ranks slice one order."""
        kept = set(map(id, shared_with_data))
        for name, rng in (self.globals | self.held()).items():
            if id(rng) not in kept and not name.startswith("datamodule."):
                rngs.seed(rng, derive("rank", rngs.digest(rng), data_rank))

    def _not_of_streams(self) -> Rngs:
        of_streams = set(map(id, self._of_streams()))
        return {name: rng for name, rng in self.held().items() if id(rng) not in of_streams}

    def _mix_in(self, seeds: Seeds) -> None:
        subkeys = seeds.by_name(self.globals, seeds.own, per_rank=False)
        for name, rng in self.globals.items():
            rngs.mix_in(rng, subkeys[name])
        for rng in self._not_of_streams().values():
            rngs.mix_in(rng, seeds.branch)

    def borrowed_by_validation(self) -> Rngs:
        return self.globals | self._not_of_streams()

    @contextmanager
    def forked(self, keys: dict[str, int]) -> Iterator[None]:
        """Seeds the generators from the keys, and afterwards leaves them as it found them."""
        held = self._not_of_streams()
        own_keys = self._validation_keys.keys
        with rngs.preserved([*self.globals.values(), *held.values()]):
            for name, rng in self.globals.items():
                rngs.seed(rng, keys[name])
            for name, rng in held.items():
                rngs.seed(rng, derive(keys[""], own_keys.get(name, name)))
            yield
