"""What runs in a worker of a stream's DataLoader. It changes no draw: it only reports, and restores on a resume."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from torch.utils.data import _DatasetKind
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_det.data.object_state import ObjectState
from lightning_det.data.run_context import RunContext
from lightning_det.data.streams.load_effects import LoadEffects
from lightning_det.data.streams.own_state import StateDictPoller
from lightning_det.data.streams.stored import OwnState, WorkerState
from lightning_det.data.worker_signals import outlast_stop_signals
from lightning_det.objects.paths import Path
from lightning_det.objects.plain import packed_states, set_packed_states, unpack
from lightning_det.objects.rngs import HOST_RNGS, Rngs, digest, mix_in


@dataclass
class BatchWithState:
    batch: Any
    worker: int
    own_state: bytes | None  # the worker's pickled `OwnState` after this batch

    def pin_memory(self) -> "BatchWithState":
        return replace(self, batch=pin_memory(self.batch))


class Report(NamedTuple):
    """A persistent worker sends one as it starts a pass, and one as it ends it."""

    worker: int
    pass_number: int  # of the loop's latest pass
    passes: int  # how many this worker has begun, the user's own included
    moment: Literal["start", "end"]
    state: WorkerState


@dataclass
class WorkerStart:
    """Stands in for the user's `worker_init_fn`."""

    have_drawn: Any  # in shared memory: whether a worker has drawn from a global generator
    pass_number: Any  # in shared memory: the number of the loop's latest pass
    pass_seed: Any  # in shared memory, for a validation's persistent workers: the seed of this pass's draws
    reports: Any  # for persistent workers: a queue of pickled `Report`s
    sends_own_state: bool
    users_init: Callable[[int], None] | None = None
    tracked_paths: list[Path] = field(default_factory=list)
    ignored_paths: list[Path] = field(default_factory=list)
    # What a resume gives the workers, by their number.
    states: dict[int, WorkerState] = field(default_factory=dict)
    own_states: dict[int, OwnState] = field(default_factory=dict)

    def __call__(self, worker_id: int) -> None:
        outlast_stop_signals()
        if self.users_init:
            self.users_init(worker_id)
        # PyTorch has no hook at the start of a pass, but makes a fetcher for each. This changes the worker's copy only.
        worker = _Worker(self, worker_id, _DatasetKind.create_fetcher)
        _DatasetKind.create_fetcher = worker.create_fetcher  # type: ignore[method-assign]


class _Worker:
    def __init__(self, start: WorkerStart, number: int, create_fetcher: Callable[..., Any]) -> None:
        self._start = start
        self._number = number
        self._create_fetcher = create_fetcher
        self._dataset: Any = None
        self._passes = 0
        self._pass_number = 0
        self._is_loops_pass = False
        self._load_effects: LoadEffects | None = None
        self._private_rngs: Rngs | None = None
        self._globals_as_seeded = packed_states(HOST_RNGS)

    def create_fetcher(self, kind: Any, dataset: Any, batched: bool, collate: Any, drop_last: bool) -> Any:
        if self._passes and dataset is not self._dataset:  # a loader within the stream
            return self._create_fetcher(kind, dataset, batched, collate, drop_last)
        if not self._passes:
            self._set_up(dataset, collate)
        self._begin_pass()
        own_state = self._start.own_states.pop(self._number, None)
        if own_state:
            self._load_effects = LoadEffects(self._state, lambda: dataset.load_state_dict(unpack(own_state["state"])))
        fetcher = self._create_fetcher(kind, dataset, batched, collate, drop_last)
        if own_state:
            set_packed_states(HOST_RNGS | self._state.rngs(), own_state["generators"])
            fetcher.ended = own_state["ended"]
        fetch = fetcher.fetch
        fetcher.fetch = lambda index: self._fetch(fetcher, fetch, index)
        return fetcher

    def _set_up(self, dataset: Any, collate: Any) -> None:
        start = self._start
        self._dataset = dataset
        self._poller = StateDictPoller(dataset)
        if start.reports or start.sends_own_state:
            context = RunContext(tracked_paths=start.tracked_paths, ignored_paths=start.ignored_paths)
            self._state = ObjectState({"dataset": dataset, "collate_fn": collate}, (), context)
            _ = self._state.baseline  # taken now, before the first pass changes anything
        if start.reports:
            start.reports.cancel_join_thread()
        if state := start.states.get(self._number):
            self._state.load_state_dict(state)
            set_packed_states(HOST_RNGS, state["globals"])

    def _begin_pass(self) -> None:
        pass_number = self._start.pass_number.value
        # The user's own code may iterate a loader with persistent workers too, and must get plain batches.
        self._is_loops_pass = pass_number != self._pass_number
        if self._start.pass_seed is not None and self._is_loops_pass:
            # Validations often end early, and how much a worker has drawn by then is a matter of timing.
            set_packed_states(HOST_RNGS, self._globals_as_seeded)
            for rng in HOST_RNGS.values():
                mix_in(rng, self._start.pass_seed.value)
        self._end_pass()
        self._passes += 1
        self._pass_number = pass_number
        self._report("start")
        self._globals_at_start = _digests_of_globals()
        self._private_rngs = None

    def _end_pass(self) -> None:
        effects = self._load_effects
        self._load_effects = None
        if effects:
            effects.undo()

    def _report(self, moment: Literal["start", "end"]) -> None:
        if self._start.reports:
            state: WorkerState = {**self._state.state_dict(), "globals": packed_states(HOST_RNGS)}
            # Pickled here, since the queue would share the tensors' memory with a worker that may be gone by then.
            self._start.reports.put(pickle.dumps(Report(self._number, self._pass_number, self._passes, moment, state)))

    def _fetch(self, fetcher: Any, fetch: Callable[[Any], Any], index: Any) -> Any:
        try:
            batch = fetch(index)
        except StopIteration:
            self._end_pass()
            self._report("end")
            raise
        if not self._start.have_drawn.value and _digests_of_globals() != self._globals_at_start:
            self._start.have_drawn.value = True
        if self._start.sends_own_state and self._is_loops_pass:
            return BatchWithState(batch, self._number, self._own_state(fetcher))
        return batch

    def _own_state(self, fetcher: Any) -> bytes | None:
        state = self._poller.poll()
        if state is None:
            return None
        if self._private_rngs is None:
            self._private_rngs = self._state.rngs()
        rngs = packed_states(self._private_rngs | (HOST_RNGS if self._start.have_drawn.value else {}))
        return pickle.dumps(OwnState(state=state, generators=rngs, ended=fetcher.ended))


def _digests_of_globals() -> list[int]:
    return list(map(digest, HOST_RNGS.values()))
