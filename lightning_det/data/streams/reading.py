"""Reads one pass over a stream on its own copies of the global generators, and records what a resume needs."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning_det.data.batch_digests import BatchDigest
from lightning_det.data.object_state import differing, digests_in
from lightning_det.data.streams.in_worker import BatchWithState
from lightning_det.data.streams.load_effects import LoadEffects, unset_attributes
from lightning_det.data.streams.own_state import StateDictPoller, has_state
from lightning_det.data.streams.stored import EarlierPass, OwnState, PassRecord, PersistentWorkers
from lightning_det.data.streams.stream import Stream
from lightning_det.hashing import fingerprint
from lightning_det.objects.lane import Lane
from lightning_det.objects.paths import Path
from lightning_det.objects.plain import packed_states, set_packed_states, unpack
from lightning_det.objects.rngs import Rngs, digest, global_rngs
from lightning_det.objects.shadowing import overriding

END = object()  # what `PassReader.pull` gives after the last batch

# The loop may hold this many batches that it has not trained on.
_FETCHED_AHEAD = 2
# The threads of these packages only move bytes, and draw no random numbers.
_PACKAGES_THAT_DO_NOT_DRAW = (
    "torch",
    "multiprocessing",
    "datasets",
    "litdata",
    "fsspec",
    "asyncio",
    "tqdm",
    "huggingface_hub",
    "lightning_det",
)


class PassReader:
    def __init__(self, stream: Stream, keys: dict[str, int], first: int = 0) -> None:
        """`keys` seed the global generators. `first` is the number of the first batch that the stream will give."""
        self._stream = stream
        self.keys = keys
        self.first = first
        self.first_digest: int | None = None
        self.pulled = first
        self.is_exhausted = False
        self._is_closed = False
        self._batches: Iterator[Any] | None = None

        self.at_start = stream.state.state_dict()
        self._digests_at_end: dict[Path, int] | None = None
        self._rngs_at_start = stream.state.rngs()
        self._lane = Lane(global_rngs(stream.surroundings.seeds().device), keys)
        self.global_rngs_at_end: dict[str, int] = {}  # the digests of the copies that the pass has drawn from
        self._drawn_by_samples: Rngs | None = None  # the global rngs that the first batch's samples drew from
        self._as_loaded: dict[str, int] = {}  # the digests of those that came with a state, after earlier batches
        self._pass_numbers = [workers.begin_pass() for workers in stream.workers]

        kept = stream.batches_to_confirm + _FETCHED_AHEAD + 1
        self._digests: deque[tuple[int, BatchDigest]] = deque(maxlen=kept)
        self._own_states: deque[tuple[int, OwnState]] = deque(maxlen=kept)  # each with the number of batches before it
        self._poller = StateDictPoller(stream.source if stream.is_training else None)
        self._private_rngs: Rngs = {}
        self._latest_of_workers: dict[int, Any] = {}
        self._last_worker = -1

        self._to_load: OwnState = {}
        self._load_effects: LoadEffects | None = None
        self._changed_by_writer: list[Path] = []
        self._unset = unset_attributes(stream.state) if stream.is_training and has_state(stream.source) else []

    def start_from(self, offset: int, own_state: OwnState, record: PassRecord) -> None:
        """Has the first `pull` load the stream's state after `offset` batches. `record` tells of those batches."""
        self.pulled = offset
        self.first_digest = record["digests"].get(self.first)
        self._to_load = own_state
        self._changed_by_writer = record["changed"]
        self._unset = record["unset"]
        self._own_states.append((offset, own_state))
        self._latest_of_workers = dict(own_state.get("workers", {}))

    def pull(self) -> Any:
        """The next batch, or `END`."""
        if self.is_exhausted:
            return END
        with self._running():
            batch = self._open() if self._batches is None else next(self._batches, END)
            if type(batch) is BatchWithState:
                self._keep_workers_state(batch)
                batch = batch.batch
            elif batch is not END:
                self._keep_own_state()
        if batch is END:
            self.is_exhausted = True
            self.close()
            return END
        may_be_a_stand_in = self._stream.cycling.is_skipping
        self._stream.cycling.count(batch)
        if not may_be_a_stand_in and (self._stream.is_training or self.first_digest is None):
            self._digests.append((self.pulled, BatchDigest(batch, self._stream.surroundings.is_ignored)))
            if self.pulled == self.first:
                self.first_digest = self.latest_digest()
        self.pulled += 1
        return batch

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lane.running(), self._stream.cycling.watching(), ExitStack() as stack:
            for workers in self._stream.workers:
                if self._batches is None:
                    workers.draw_seed()
                stack.enter_context(workers.instrumented())
            yield

    def _open(self) -> Any:
        """Starts the iteration, and returns the first batch."""
        stream = self._stream
        earlier_threads = set(threading.enumerate())
        if "state" in self._to_load:
            load = partial(stream.source.load_state_dict, unpack(self._to_load["state"]))
            self._load_effects = LoadEffects(stream.state, load, self._unset)
        with self._noting_draws_before_collation():
            self._batches = iter(stream.loader)
        if "state" in self._to_load:  # after `iter`, which must draw what it drew at the pass's start
            set_packed_states(stream.state.rngs() | self._lane.rngs, self._to_load["generators"])
            self._as_loaded = {name: digest(rng) for name, rng in self._lane.rngs.items()}
        batch = next(self._batches, END)
        self._private_rngs = stream.state.rngs() if has_state(stream.source) else {}
        for workers in stream.workers:
            workers.after_first_batch()
        new_threads = set(threading.enumerate()) - earlier_threads
        stream.threads = {thread for thread in stream.threads if thread.is_alive()} | new_threads
        if any(map(_may_draw, stream.threads)):
            # Switching a generator under such a thread would repeat its draws, or hand it the model's.
            drawn = self._lane.used_on_host() if self._drawn_by_samples is None else self._drawn_by_samples
            self._lane.keep(drawn, stand_ins=stream.is_training)
            stream.draws_in_threads |= bool(drawn)
        return batch

    def _noting_draws_before_collation(self) -> AbstractContextManager[None]:
        """A DataLoader collates in the thread that iterates it, so no thread of the stream makes those draws."""
        loader = self._stream.loader
        if self._stream.source is loader:
            return nullcontext()

        def collate(users_collate: Callable[[Any], Any], samples: Any) -> Any:
            if self._drawn_by_samples is None:
                used = self._lane.used_on_host().items()
                self._drawn_by_samples = {name: rng for name, rng in used if digest(rng) != self._as_loaded.get(name)}
            return users_collate(samples)

        return overriding(loader, collate_fn=collate)

    def _keep_own_state(self) -> None:
        state = self._poller.poll()
        if state is not None:
            rngs = packed_states(self._private_rngs | self._lane.drawn_from())
            self._own_states.append((self.pulled + 1, OwnState(state=state, generators=rngs)))

    def _keep_workers_state(self, received: BatchWithState) -> None:
        """A resumed DataLoader asks worker 0 first, so the workers' states are of use only at the start of a round."""
        if received.worker <= self._last_worker and all(self._latest_of_workers.values()):
            self._own_states.append((self.pulled, OwnState(workers=dict(self._latest_of_workers))))
        self._latest_of_workers[received.worker] = received.own_state
        self._last_worker = received.worker

    def renumber_from(self, offset: int) -> None:
        """Gives the one batch that has been pulled the number `offset`."""
        self._digests = deque([(offset, self._digests[-1][1])], self._digests.maxlen)
        self._own_states = deque([(offset + 1, state) for _, state in self._own_states], self._own_states.maxlen)
        self.first = offset
        self.pulled = offset + 1

    def latest_digest(self) -> int:
        return self._digests[-1][1].result()

    def close(self) -> None:
        """Drops the iterator, which runs the stream's `finally` and ends workers that do not persist."""
        if self._is_closed:
            return
        self._is_closed = True
        with self._lane.running():
            self._batches = iter(())
            self.global_rngs_at_end = {name: digest(rng) for name, rng in self._lane.used_on_host().items()}
        self._lane.release()
        if self._load_effects:
            self._load_effects.undo(self._changed_by_writer)
        self._digests_at_end = self._stream.state.digests()

    def record(self, offset: int, size: list[Any], earlier: list[EarlierPass]) -> PassRecord:
        """What a resume after `offset` batches needs."""
        own_state, is_confirmable = self._best_own_state(offset)
        rngs = packed_states(self._rngs_at_start)
        rngs_at_start = self.at_start["generators"]
        at_save = self._stream.state.values()
        digests: dict[int, int | None] = {number: each.result() for number, each in self._digests}
        return PassRecord(
            at_save=at_save,
            was_changed=self._digests_at_end not in (None, digests_in(at_save)),
            unset=self._unset,
            keys=self.keys,
            first=self.first,
            worker_counts=self._stream.worker_counts(),
            digests=digests | {self.first: self.first_digest},
            pulled=self.pulled,
            is_exhausted=self.is_exhausted,
            mark=own_state,
            mark_is_confirmed=is_confirmable,
            changed=list(differing(digests_in(self.at_start), digests_in(at_save))),
            drawn=[name for name in rngs if fingerprint(rngs[name]) != fingerprint(rngs_at_start.get(name))],
            workers=self.workers_at_start(),
            earlier=list(earlier),
            size=size,
            inner_pass=self._stream.cycling.latest_pass(),
        )

    def _best_own_state(self, offset: int) -> tuple[list[Any] | None, bool]:
        """The latest state that enough batches follow to confirm it, or else the earliest, and which of the two."""
        stream = self._stream
        if not stream.state_is_in_workers and any(workers.have_drawn for workers in stream.workers):
            return None, False  # a loader's `state_dict` lacks its workers' global generators
        usable = [(at, state) for at, state in self._own_states if at <= offset and at < self.pulled]
        if not usable:
            return None, False
        confirmable = [(at, state) for at, state in usable if at <= self.pulled - stream.batches_to_confirm]
        at, state = confirmable[-1] if confirmable else usable[0]
        return [at, _unpickled(state)], bool(confirmable)

    def workers_at_start(self) -> list[PersistentWorkers | None]:
        numbered = zip(self._stream.workers, self._pass_numbers, strict=True)
        return [workers.at_start_of(number) for workers, number in numbered]


def _unpickled(state: OwnState) -> OwnState:
    if "workers" not in state:
        return state
    workers = state["workers"].items()
    return OwnState(workers={number: pickle.loads(each) if type(each) is bytes else each for number, each in workers})


def _may_draw(thread: threading.Thread) -> bool:
    code = vars(thread).get("_target") or type(thread)
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    return thread.is_alive() and package not in _PACKAGES_THAT_DO_NOT_DRAW
