"""Reads one process's share of a stream under keys, and notes the stream's own state along the way."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_det.data.keying import PassKeys
from lightning_det.objects.generators import Lane, digest, preserved, seed_by_name
from lightning_det.objects.keys import derive
from lightning_det.objects.plain import pack, pack_users_state, unpack
from lightning_det.objects.search import find_generators

# A `state_dict` that takes longer is called less often, so that it costs about a twentieth of the time.
_CHEAP_STATE_SECONDS = 0.005
_STATE_COST_RATIO = 20
_HOST = torch.device("cpu")


class Share(NamedTuple):
    """How far one process has read, and the stream's latest state with the number of batches before it."""

    batches: int = 0
    state_at: int = 0
    state: Any = None


@dataclass
class Parcel:
    """A batch on its way from a reader. One without a share only stands in for a skipped batch."""

    batch: Any = None
    worker: int = 0
    share: Share | None = None

    def pin_memory(self) -> "Parcel":
        return replace(self, batch=pin_memory(self.batch))


@dataclass(frozen=True)
class Batching:
    size: int | None = None
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


class StreamReader(IterableDataset):
    def __init__(self, source: Any, roots: dict[str, Any], batching: Batching, *, notes_state: bool) -> None:
        self.source = source
        self.roots = roots
        self._batching = batching
        self._notes_state = notes_state
        self._keys: PassKeys
        self._resume: dict[int, tuple[Share, int]] = {}
        self._seeded_by_worker: dict[str, int] = {}
        # Persistent workers learn of a new pass through this shared memory.
        self.moment = torch.zeros(8, dtype=torch.uint8)

    def prepare(self, keys: PassKeys, resume: dict[int, tuple[Share, int]]) -> None:
        """`resume` has, for each worker, where it was and how many empty parcels bring it to its turn."""
        self._keys, self._resume = keys, resume
        self.moment.copy_(torch.tensor(list(keys.moment.to_bytes(8, "little"))))

    def start_worker(self, users_init: Callable[[], Any]) -> None:
        before = {name: digest(generator) for name, generator in find_generators(self.roots).items()}
        users_init()
        after = {name: digest(generator) for name, generator in find_generators(self.roots).items()}
        self._seeded_by_worker = dict(after.items() - before.items())

    def __iter__(self) -> Iterator[Parcel]:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        share, skips = self._resume.get(number, (Share(), 0))
        self._resume = {}
        moment = int.from_bytes(bytes(self.moment.tolist()), "little")
        keys = replace(self._keys, moment=moment, private=self._keys.private | self._seeded_by_worker)
        return self._parcels(_Reading(self, keys, number, workers, share), number, share, skips)

    def _parcels(self, reading: "_Reading", worker: int, share: Share, skips: int) -> Iterator[Parcel]:
        batches = reading.batches(self._batching)
        for skipped in range(skips):
            if skipped < share.batches - share.state_at:
                next(batches, None)
            yield Parcel()
        next_state_time = 0.0
        for batch in batches:
            share = Share(share.batches + 1)
            if self._notes_state and reading.has_state and (started := time.monotonic()) >= next_state_time:
                share = Share(share.batches, share.batches, reading.state())
                cost = time.monotonic() - started
                next_state_time = started + _STATE_COST_RATIO * cost if cost > _CHEAP_STATE_SECONDS else 0.0
            yield Parcel(batch, worker, share)


class _Reading:
    """One pass. Streams shuffle their shards alike and then slice them, so what shuffles gets no rank or worker."""

    def __init__(self, reader: StreamReader, keys: PassKeys, worker: int, workers: int, share: Share) -> None:
        self._source, self._keys, self._worker, self._share = reader.source, keys, worker, share
        private = find_generators(reader.roots)
        self._lane = Lane(private, {name: keys.of_private(name) for name in private})
        self._globals = keys.global_generators()
        self._opening_key = keys.order() if workers == 1 else keys.augmentation(worker)
        self._samples: Iterator[Any] = iter(())

    @property
    def has_state(self) -> bool:
        return has_state(self._source) or has_state(self._samples)

    def state(self) -> Any:
        holders = {"source": self._source, "iterator": None if self._samples is self._source else self._samples}
        with preserved(self._globals.values()), self._lane.running():
            state = {name: pack_users_state(held.state_dict()) for name, held in holders.items() if has_state(held)}
        return state | {"generators": pack(self._lane.states)}

    def _open(self) -> None:
        state = unpack(self._share.state or {}, _HOST)
        self._lane.states = state.get("generators", {})
        with preserved(self._globals.values()), self._lane.running():
            seed_by_name(self._globals, derive(self._opening_key, "open"))
            if "source" in state:
                self._source.load_state_dict(state["source"])
            self._samples = iter(self._source)
            if "iterator" in state:
                self._samples.load_state_dict(state["iterator"])

    def batches(self, batching: Batching) -> Iterator[Any]:
        self._open()
        size = batching.size or 1
        for number in count(self._share.state_at):
            with preserved(self._globals.values()), self._lane.running():
                samples: list[Any] = []
                if number == 0:  # a generator function shuffles when its first sample is asked for
                    seed_by_name(self._globals, self._opening_key)
                    samples += islice(self._samples, 1)
                    if not samples:
                        return
                seed_by_name(self._globals, self._keys.augmentation(self._worker, number))
                samples += islice(self._samples, size - len(samples))
                if not samples or (batching.drop_last and len(samples) < size):
                    return
                batch = samples if batching.size else samples[0]
                batch = batching.collate(batch) if batching.collate else batch
            yield batch
            if len(samples) < size:
                return
