"""The samplers of one map-style loader: their batches of indices under a key, and what they carry between passes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from torch.utils.data import Dataset, DistributedSampler, Sampler

from lightning_det.data.keying import PassKeys
from lightning_det.data.loader import Surroundings
from lightning_det.data.streams.carried import is_opaque_iterator
from lightning_det.objects.baseline import Baseline, Place, holders_in, tables_of
from lightning_det.objects.changes import Changes
from lightning_det.objects.generators import Generators, global_generators, preserved
from lightning_det.objects.in_place import REFILLABLE
from lightning_det.objects.keys import derive
from lightning_det.objects.lane import Lane
from lightning_det.objects.members import attributes_of, builtin_base, is_users_class
from lightning_det.objects.search import find, walk

# These samplers read nothing that training changes, so drawing ahead is invisible and saves switching generators.
_PREDICTABLE_PACKAGES = ("torch.", "torchdata.", "lightning_fabric.", "lightning.fabric.")
_BATCHES_AHEAD = 64


class Samplers:
    def __init__(self, sampler: Any, dataset: Any, number: int, surroundings: Surroundings) -> None:
        self.outermost, self._dataset = sampler, dataset
        # Any iterable may serve as a sampler, so those that are no `Sampler` are known by their attribute's name.
        self._within = {
            name: value
            for name, value, _ in walk({"sampler": sampler})
            if isinstance(value, Sampler) or (name.endswith("sampler") and not builtin_base(type(value)))
        }
        self.are_torchs = all(type(item).__module__.startswith(_PREDICTABLE_PACKAGES) for item in self._within.values())
        self._model, self._device = surroundings.model, surroundings.seeds().device
        data = [dataset, self._model, *find({"": sampler}, Dataset, [self._model]).values()]
        helpers = {
            name: item for name, item in holders_in({"sampler": sampler}, data).items() if is_users_class(type(item))
        }
        built = Baseline(tables_of(helpers | self._within)).note_as_built(surroundings.as_built.get(number))
        surroundings.as_built[number], self._changes = built, Changes(built, self._device)
        held = [sampler, *(value for _, value in self._changes.built.items())]
        self.can_be_tried = not any(is_opaque_iterator(value) and not attributes_of(value) for value in held)

    def __len__(self) -> int:
        """0 where it is unknown."""
        with suppress(TypeError, NotImplementedError), preserved(global_generators(self._device).values()):
            return len(self.outermost)
        return 0

    def drift(self) -> dict[Place, Any]:
        """Such as a counter, or a list that is shuffled in place. An iterator is made anew for each pass."""
        built = self._changes.built
        changed = {place: value for place in built.changed() if (value := built.now(place)) is not self._dataset}
        packed = self._changes.pack(changed)
        return packed.of_whole_objects(place for place in packed.failures if not is_opaque_iterator(changed[place]))

    def restore(self, drift: dict[Place, Any] | None) -> None:
        self._changes.restore(drift or {}, self._changes.built.tables)

    def held_by_model(self, drift: dict[Place, Any] | None) -> dict[Place, Any]:
        """The part that training may change and save, such as the weights of the samples."""
        modules = [attributes_of(module) for module in self._model.modules()] if drift else []
        held = {id(value) for own in modules for table in (own, own.get("_buffers", {})) for value in table.values()}
        lent = {place: packed for place, packed in (drift or {}).items() if id(self._changes.built.now(place)) in held}
        return {
            place: packed for place, packed in lent.items() if isinstance(self._changes.built.now(place), REFILLABLE)
        }

    @contextmanager
    def borrowing(self, drift: dict[Place, Any]) -> Iterator[None]:
        """What the samplers themselves have not changed by the end goes back to its owner's value."""
        if not drift:
            yield
            return
        before = Baseline(self._changes.built.tables, undoable=True)
        self.restore(drift)
        borrowed = Baseline(before.tables)
        yield
        before.undo(drift.keys() - set(borrowed.changed()))

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        before = Baseline(self._changes.built.tables, undoable=True)
        try:
            yield
        finally:
            before.undo()

    def batches(self, keys: PassKeys, private: Generators) -> "IndexBatches":
        sliced_by_rank = any(isinstance(sampler, DistributedSampler) for sampler in self._within.values())
        if keys.seeds.version > 1:  # one that a sampler has made for itself goes on, as part of the drift
            private = {name: generator for name, generator in private.items() if name in keys.private}
        shared = keys.global_generators()
        lane_keys = keys.order(shared, sliced_by_rank=sliced_by_rank)
        lane_keys |= {name: derive(keys.of_private(name), "order") for name in private}
        return IndexBatches(self, Lane(shared | private, lane_keys))


class IndexBatches:
    """One pass."""

    def __init__(self, samplers: Samplers, lane: Lane) -> None:
        self._samplers, self._lane, self._length = samplers, lane, len(samplers)
        with lane.running():
            indices = iter(samplers.outermost)

        self._indices = _without_restarts(indices)

    def take(self, count: int) -> list[Any]:
        with self._lane.running():
            return [list(batch) if type(batch) is list else batch for batch in islice(self._indices, count)]

    def skip(self, count: int) -> int:
        with self._lane.running():
            return sum(1 for _ in islice(self._indices, count))

    def take_next(self, number: int) -> list[Any]:
        """Asking past the last batch runs the sampler's own ending, as prefetching workers would."""
        return self.take(_BATCHES_AHEAD if self._samplers.are_torchs else 2 if number + 1 == self._length else 1)


def _without_restarts(indices: Iterator[Any]) -> Iterator[Any]:
    """Some samplers are their own iterators, and start again at each `iter`, which `islice` and `for` call."""
    with suppress(StopIteration):
        while True:
            yield next(indices)
