"""Shortens the fast-forward of an iterator that goes over a map-style loader again and again.

The iterator's own code still runs from its start, so it counts its passes and calls `set_epoch` as it did. But up to
the loader's latest pass, it is handed one batch over and over, and the dataset is not read. That is sound only for an
iterator that hands on what it gets, so the run that saves checks this in each pass.
"""

import gc
import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from lightning_det.data.batch_digests import BatchDigest
from lightning_det.data.loader import TRAIN, Surroundings, iterated_by
from lightning_det.data.object_state import ObjectState
from lightning_det.data.streams.stored import InnerPass, StoredCursor
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.members import attributes_of
from lightning_det.objects.plain import packed_states, set_packed_states
from lightning_det.objects.rngs import Rngs, global_rngs
from lightning_det.objects.search import find, find_rngs

# These hand on what they get, and keep none of it.
_WRAPPERS = (itertools.islice, enumerate, zip)


class Cycling:
    def __init__(self, iterator: Any, surroundings: Surroundings) -> None:
        self._iterator = _without_wrappers(iterator)
        self._surroundings = surroundings
        is_served = surroundings.stage == TRAIN and is_opaque_iterator(iterator)
        self._loaders = _loaders_in_reach(self._iterator, surroundings.model) if is_served else []
        self._given = 0  # the batches that the iterator has handed out
        # The loader's latest pass.
        self._loader: DataLoader | None = None
        self._samplers: ObjectState | None = None
        self._latest: InnerPass | None = None
        self._began_at = 0
        self._length = 0
        self._first_digest: int | None = None  # until the iterator has handed that batch out
        self._numbers: dict[str, float] = {}  # the iterator's own, as that pass began
        self._sizes: dict[str, int] = {}  # of its containers
        # A resume.
        self._to_restore: InnerPass | None = None
        self._real_from = 0
        self._stand_in: list[Any] = []

    @property
    def is_skipping(self) -> bool:
        """Whether the next batch may be a stand-in."""
        return self._given < self._real_from

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around each pull. Other code that iterates the loader, such as a validation, is left alone."""
        loaders = self._loaders
        for loader in loaders:
            vars(loader)["_get_iterator"] = partial(self._begin_pass, loader)
        try:
            yield
        finally:
            for loader in loaders:
                del vars(loader)["_get_iterator"]

    def count(self, batch: Any) -> None:
        """Called for each batch that the iterator hands out."""
        if self._first_digest is not None and self._first_digest != self._digest(batch):
            self._give_up()
        self._first_digest = None
        self._given += 1

    def _digest(self, batch: Any) -> int:
        return BatchDigest(batch, self._surroundings.is_ignored).result()

    def _give_up(self) -> None:
        self._loaders = []
        self._latest = None

    def _begin_pass(self, loader: DataLoader) -> Iterator[Any]:
        if self.is_skipping:
            return self._stand_ins(loader, min(len(loader), self._real_from - self._given))
        if self._loader is None:
            self._loader = loader
            skipped = [self._surroundings.model, loader.dataset]
            self._samplers = ObjectState({"sampler": loader._index_sampler}, skipped, self._surroundings.run)
        assert self._samplers
        if stored := self._to_restore:
            self._to_restore = None
            self._stand_in = []
            self._samplers.restore(stored["samplers"])
            set_packed_states(self._rngs(loader), stored["generators"])

        values = self._samplers.values()
        variables = _variables_of(self._iterator).items()
        numbers = {name: value for name, value in variables if type(value) in (int, float)}
        sizes = {name: len(value) for name, value in variables if isinstance(value, list | dict | deque | set)}
        has_handed_on = not self._latest or (loader is self._loader and self._has_only_counted(numbers, sizes))
        if not (self._loaders and has_handed_on and values["is_whole"]):
            self._give_up()
            return type(loader)._get_iterator(loader)
        self._latest = InnerPass(given=0, samplers=values, generators=packed_states(self._rngs(loader)))
        self._began_at = self._given
        self._length = len(loader)
        self._numbers = numbers
        self._sizes = sizes
        return self._noting_first(type(loader)._get_iterator(loader))

    def _has_only_counted(self, numbers: dict[str, float], sizes: dict[str, int]) -> bool:
        """Whether the iterator has given the whole pass, collected nothing, and counted only passes and batches."""
        changes = {value - self._numbers.get(name, value) for name, value in numbers.items()}
        has_collected = any(size != self._sizes.get(name, size) for name, size in sizes.items())
        return self._given - self._began_at == self._length and changes <= {0, 1, self._length} and not has_collected

    def _rngs(self, loader: DataLoader) -> Rngs:
        own = find_rngs({"loader": loader}, [self._surroundings.model])
        return own | global_rngs(self._surroundings.seeds().device)

    def _noting_first(self, batches: Any) -> Iterator[Any]:
        """The user's code gets PyTorch's own iterator, which has a length."""

        def first_batch() -> Any:
            del vars(batches)["_next_data"]
            batch = batches._next_data()
            self._first_digest = self._digest(batch)
            return batch

        vars(batches)["_next_data"] = first_batch
        return batches

    def _stand_ins(self, loader: DataLoader, count: int) -> Iterator[Any]:
        self._stand_in = self._stand_in or [next(type(loader)._get_iterator(loader))]
        return iter(self._stand_in * count)

    def latest_pass(self) -> InnerPass | None:
        """None if a resume has to read all passes."""
        return self._latest and self._latest | {"given": self._given - self._began_at}

    def prepare_fast_forward(self, cursor: StoredCursor) -> None:
        record = cursor.record
        inner_pass = record.get("inner_pass")
        batches = sum(each["pulled"] for each in record["earlier"]) + record["pulled"] - record["first"]
        read_ahead = record["pulled"] - cursor.offset  # these will be trained on, so they must be real
        is_within = inner_pass is not None and read_ahead <= inner_pass["given"] <= batches
        self._latest = None
        self._given = 0
        self._to_restore = inner_pass if is_within and self._loaders else None
        self._real_from = batches - self._to_restore["given"] if self._to_restore else 0


def _without_wrappers(iterator: Any) -> Any:
    """The first iterator of the user's own inside. Only the garbage collector can see into a built-in one."""
    waiting = [iterator]
    while type(iterator) in _WRAPPERS and waiting:
        item = waiting.pop(0)
        if type(item) in (*_WRAPPERS, tuple):
            waiting += gc.get_referents(item)
        elif is_opaque_iterator(item) and _variables_of(item):
            return item
    return iterator


def _variables_of(iterator: Any) -> dict[str, Any]:
    is_generator = isinstance(iterator, GeneratorType)
    return dict(inspect.getgeneratorlocals(iterator) if is_generator else attributes_of(iterator))


def _loaders_in_reach(iterator: Any, model: Any) -> list[DataLoader]:
    """Those whose passes depend on nothing but their samplers and the generators. A generator may read a global."""
    roots = _variables_of(iterator)
    if isinstance(iterator, GeneratorType) and iterator.gi_frame:
        scope = iterator.gi_frame.f_globals.copy()
        roots = {name: value for name, value in scope.items() if hasattr(type(value), "__iter__")} | roots
    return list(filter(_is_plain, find(roots, DataLoader, [model]).values()))


def _is_plain(loader: DataLoader) -> bool:
    is_map_style = not isinstance(loader.dataset, IterableDataset | MapDataPipe)
    has_length = hasattr(loader._index_sampler, "__len__") and hasattr(loader.sampler, "__len__")
    return is_map_style and has_length and iterated_by(loader) == {"torch"} and not loader.persistent_workers
