"""The samplers of one map-style loader: their batches of indices under a key, and their state between passes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from torch.utils.data import Dataset, DistributedSampler, Sampler

from lightning_det.data.keying import PassKeys
from lightning_det.data.loader import Surroundings
from lightning_det.data.object_state import ObjectState, Values
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.keys import derive
from lightning_det.objects.lane import Lane
from lightning_det.objects.members import attributes_of, builtin_base
from lightning_det.objects.rngs import Rngs, global_rngs, preserved
from lightning_det.objects.search import find, walk

# These samplers read nothing that training changes, so drawing ahead is invisible and saves switching generators.
_PREDICTABLE_PACKAGES = ("torch.", "torchdata.", "lightning_fabric.", "lightning.fabric.")
_PREDICTABLE_OF_ACCELERATE = ("SeedableRandomSampler", "BatchSamplerShard")
_BATCHES_AHEAD = 64


def _is_predictable(sampler: Any) -> bool:
    kind = type(sampler)
    if kind.__module__.startswith("accelerate."):
        return kind.__name__ in _PREDICTABLE_OF_ACCELERATE
    return kind.__module__.startswith(_PREDICTABLE_PACKAGES)


class Samplers:
    def __init__(self, sampler: Any, dataset: Any, surroundings: Surroundings) -> None:
        self.outermost = sampler
        # Any iterable may serve as a sampler, so those that are no `Sampler` are known by their attribute's name.
        self.within = {
            name: value
            for name, value, _ in walk({"sampler": sampler})
            if isinstance(value, Sampler) or (name.endswith("sampler") and not builtin_base(type(value)))
        }
        self.are_torchs = all(map(_is_predictable, self.within.values()))
        self._device = surroundings.seeds().device
        model = surroundings.model
        data = [dataset, model, *find({"": sampler}, Dataset, [model]).values()]
        self._state = ObjectState({"sampler": sampler}, data, surroundings.run)

    @property
    def can_be_tried(self) -> bool:
        """False if a trial pass would use up an iterator. Only one whose attributes show its position can be reset."""
        iterators = list(self._state.iterators().values())
        if is_opaque_iterator(self.outermost):
            iterators.append(self.outermost)
        return all(map(attributes_of, iterators))

    def __len__(self) -> int:
        """The number of batches, or 0 if that is unknown."""
        may_draw_from = () if self.are_torchs else global_rngs(self._device).values()
        with suppress(TypeError, NotImplementedError), preserved(may_draw_from):
            return len(self.outermost)
        return 0

    def values(self) -> Values:
        """What has changed in the samplers, such as a counter or a list that is shuffled in place."""
        return self._state.values()

    def restore(self, values: Values | None) -> None:
        """A sampler's iterator cannot be stored. Each pass makes a new one, so the other values are restored anyway."""
        if values:
            self._state.restore(values, partial=True)

    @contextmanager
    def fast_forwarding(self, at_start: Values | None, at_save: Values | None) -> Iterator[None]:
        """Within this block the samplers are as at the pass's start.

        Training may since have changed what they read, such as the samples' weights. That comes back afterwards.
        """
        before_resume = self._state.undo_point()
        self.restore(at_start)
        digests_at_start = self._state.digests()
        yield
        if at_save:
            self._state.redo_outside_changes(before_resume, digests_at_start, at_save)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        undo_point = self._state.undo_point()
        try:
            yield
        finally:
            undo_point.undo()

    def batches(self, keys: PassKeys, private: Rngs) -> "IndexBatches":
        sliced_by_rank = any(isinstance(sampler, DistributedSampler) for sampler in self.within.values())
        if keys.seeds.rules.late_sampler_rngs_are_unkeyed:
            private = {name: rng for name, rng in private.items() if name in keys.private}
        # Reading NumPy's state is slow, and torch's samplers draw from no other global generator than torch's.
        unused = ("python", "numpy") if self.are_torchs else ()
        shared = {name: rng for name, rng in keys.global_rngs().items() if name not in unused}
        lane_keys = keys.order(shared, sliced_by_rank=sliced_by_rank)
        lane_keys |= {name: derive(keys.of_private(name), "order") for name in private}
        return IndexBatches(self, Lane(shared | private, lane_keys))


class IndexBatches:
    """The batches of indices of one pass."""

    def __init__(self, samplers: Samplers, lane: Lane) -> None:
        self._samplers = samplers
        self._lane = lane
        self._length = len(samplers)
        with lane.running():
            indices = iter(samplers.outermost)

        self._indices = _without_restarts(indices)
        self.asked_for = 0  # batches, counting those asked for past the pass's end

    def take(self, count: int) -> list[Any]:
        self.asked_for += count
        with self._lane.running():
            return [list(batch) if type(batch) is list else batch for batch in islice(self._indices, count)]

    def skip(self, count: int) -> int:
        self.asked_for += count
        with self._lane.running():
            return sum(1 for _ in islice(self._indices, count))

    def take_next(self, number: int) -> list[Any]:
        """The batch of that number, and perhaps later ones."""
        if self._samplers.are_torchs:
            return self.take(_BATCHES_AHEAD)
        # Asking past the last batch runs the sampler's code after its last `yield`, as prefetching workers would.
        return self.take(2 if number + 1 == self._length else 1)


def _without_restarts(indices: Iterator[Any]) -> Iterator[Any]:
    """Some samplers are their own iterators, and start again at each `iter`, which `islice` and `for` call."""
    with suppress(StopIteration):
        while True:
            yield next(indices)
