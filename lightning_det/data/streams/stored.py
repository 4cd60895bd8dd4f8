"""A stream's position, as a checkpoint holds it. The keys of these dicts are part of the format."""

from typing import Any, NamedTuple, TypedDict

from lightning_det.data.object_state import Values, ValuesAndRngs, held_back, with_held_back
from lightning_det.objects.paths import Path


class OwnState(TypedDict, total=False):
    """The stream's own `state_dict` after some batch. A stream that runs in workers has only `workers`."""

    state: Any  # packed
    generators: dict[str, Any]
    ended: bool  # in a worker: the dataset ran out during that batch
    workers: dict[int, Any]  # an `OwnState` for each worker. It is pickled until a checkpoint needs it.


class WorkerState(ValuesAndRngs):
    """A persistent worker's copy of the dataset."""

    globals: dict[str, Any]  # the worker's global generators


class PersistentWorkers(TypedDict):
    """What the persistent workers of one DataLoader keep from pass to pass."""

    seed: int
    carried: dict[int, WorkerState]  # by worker
    as_first_started: Values | None  # the dataset in the main process, when the workers copied it


class _StartOfFirstPass(TypedDict, total=False):
    drift: ValuesAndRngs  # the stream's attributes
    workers: list[PersistentWorkers | None]


class EarlierPass(_StartOfFirstPass):
    """A finished pass over an iterator that continues from pass to pass. Only the first has its start."""

    keys: dict[str, int]
    pulled: int
    is_exhausted: bool


class InnerPass(TypedDict):
    """The latest pass of a map-style loader within an iterator, and the state that it began from."""

    given: int  # the batches since then
    samplers: Values
    generators: dict[str, Any]


class _OfIterator(TypedDict, total=False):
    inner_pass: InnerPass | None


class PassRecord(_OfIterator):
    """A pass up to the save. The loop reads ahead, so `pulled` may exceed the batches that it has trained on."""

    keys: dict[str, int]  # the seeds of the stream's copies of the global generators
    first: int  # the number of the first batch: 0, unless the stream found its own position on a resume
    pulled: int
    is_exhausted: bool
    digests: dict[int, int | None]  # of the first and the latest batches, by number
    size: list[Any]
    earlier: list[EarlierPass]
    worker_counts: list[int]
    workers: list[PersistentWorkers | None]  # at the pass's start
    mark: list[Any] | None  # a number of batches, and the `OwnState` after them
    mark_is_confirmed: bool  # enough batches follow that state to check it for every worker
    unset: list[tuple[Path, Any]]  # see `load_effects.unset_attributes`
    at_save: Values | None  # the stream's attributes at the save
    changed: list[Path]  # the attributes that have changed since the pass's start
    drawn: list[str]  # the stream's own generators that have changed since then
    was_changed: bool  # something has changed the stream after the pass's end


class StoredCursor(NamedTuple):
    """A `Cursor` inside a stream's pass. It is stored as a plain tuple."""

    epoch: int
    turn: int
    offset: int
    at_start: ValuesAndRngs  # the stream's attributes at the pass's start
    record: PassRecord

    def workers_at_start(self) -> list[WorkerState]:
        """The persistent workers' copies of the dataset at the pass's start."""
        return [state for each in self.record["workers"] if each for state in each["carried"].values()]

    def has_held_back_values(self) -> bool:
        return any(held_back(state["changes"]) for state in (self.at_start, *self.workers_at_start()))

    def with_held_back_values(self) -> "StoredCursor":
        """A copy whose pass begins with those values too, in the main process and in the workers."""
        record = self.record.copy()
        record["workers"] = [each and each.copy() for each in record["workers"]]
        for each in filter(None, record["workers"]):
            each["carried"] = {worker: with_held_back(state) for worker, state in each["carried"].items()}
        return self._replace(at_start=with_held_back(self.at_start), record=record)


class BetweenPasses(TypedDict):
    """What a stream's next pass begins from."""

    carried: ValuesAndRngs  # the stream's attributes
    workers: list[PersistentWorkers | None]  # None where they cannot tell their state, and empty unless persistent
    globals: dict[str, int]  # see `ResumableLoader.take_global_rng_digests`
    is_whole: bool  # these values are all that the next pass needs
    last: tuple[Any, ...] | None  # the `StoredCursor` at the end of the last pass
