"""Fabric, Accelerate and tqdm wrap a loader. Their own code still runs, on the inner loader's resumable batches."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_det.compat.dispatcher import filled_as_stored
from lightning_det.data.accelerate import StandIn, Start, is_dispatcher
from lightning_det.loop import fabric
from lightning_det.objects.members import attributes_of
from lightning_det.objects.owners import is_from
from lightning_det.ranks.group import Ranks

_SAMPLER_ATTRIBUTES = ("sampler", "batch_sampler")


class Unwrapped:
    """A loader as it is, and the base of the others. The methods stand in the order of their calls."""

    is_read_again = False  # whether a resume begins at the start of the pass, and skips to the position

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def prepare(self, ranks: Ranks) -> None:
        """Called before the loader's generators get their keys."""

    def repeat_set_epoch(self, epoch: int) -> None:
        """A resume between passes goes back to the end of the last one."""

    def batches(self, start: Start, epoch: int, own_passes: int) -> Iterator[Any]:
        """`start` begins the inner pass. `own_passes` runs ahead of `epoch` where an epoch reads this loader twice."""
        for sampler in samplers_of(self.loader):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)
        return start()

    def pulled_for(self, batches: int) -> int:
        """How many of the inner loader's batches went into that many of its own, at most."""
        return batches

    def state_dict(self, batches: int) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        """Called before all others, for a resume inside the pass."""


class _Fabric(Unwrapped):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(vars(wrapper)[fabric.INNER_LOADER])
        self._wrapper = wrapper

    def batches(self, start: Start, epoch: int, own_passes: int) -> Iterator[Any]:
        vars(self._wrapper)[fabric.PASSES_BEGUN] = own_passes
        return _around(self._wrapper, fabric.INNER_LOADER, start)


class _Accelerate(Unwrapped):
    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper.base_dataloader)
        self._wrapper = wrapper
        self._skipped = wrapper.skip_batches  # of a stream, by `skip_first_batches`, as the pass began
        self._is_resumed = False
        if self._skipping_sampler() and not self._skipping_sampler().skip_batches:
            self._drop_skipping_sampler()

    def _skipping_sampler(self) -> Any:
        """What `skip_first_batches` puts around the sampler of map-style data, or None."""
        sampler = self.loader._index_sampler
        return sampler if is_from(("accelerate",), "SkipBatchSampler", sampler) else None

    def _drop_skipping_sampler(self) -> None:
        inner = self._skipping_sampler().batch_sampler
        self.loader = copy.copy(self.loader)
        vars(self.loader)["sampler" if self.loader.batch_sampler is None else "batch_sampler"] = inner

    def prepare(self, ranks: Ranks) -> None:
        """The wrapper does the same as a pass begins, which would look like a new seed."""
        own = vars(self._wrapper)
        if (rng := own.get("synchronized_generator")) and "generator" in (own["rng_types"] or ()):
            rng.set_state(ranks.broadcast(rng.get_state()))

    def repeat_set_epoch(self, epoch: int) -> None:
        self._wrapper.set_epoch(epoch)

    def batches(self, start: Start, epoch: int, own_passes: int) -> Iterator[Any]:
        wrapper = self._wrapper
        wrapper.iteration = max(wrapper.iteration, own_passes)
        # The inner loader itself is not iterated. Asked for its state, it would start an iterator, which draws.
        vars(wrapper)["_update_state_dict"] = lambda: None
        to_skip = wrapper.skip_batches
        if self._is_resumed:  # the loop goes to the position by itself
            wrapper.skip_batches = 0
        try:
            yield from _around(wrapper, "base_dataloader", start)
        finally:
            del vars(wrapper)["_update_state_dict"]
            wrapper.skip_batches = to_skip

    def pulled_for(self, batches: int) -> int:
        return self._skipped + batches

    def state_dict(self, batches: int) -> Any:
        return {"skipped": self._skipped, "is_whole": not self._skipping_sampler()}

    def load_state_dict(self, state: Any) -> None:
        """The loop goes to the position by itself, so a skip that the script adds for the resume is left out."""
        state = state or {}
        self._skipped = state.get("skipped", 0)
        self._is_resumed = True
        if self._skipping_sampler() and state.get("is_whole"):
            self._drop_skipping_sampler()


class _Dispatcher(_Accelerate):
    """Rank 0 reads for all, and fills a short last batch with samples of the pass's first.

    No checkpoint may hold those samples, so on several ranks a resume reads the pass again.
    """

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self.is_read_again = wrapper.state.num_processes > 1 and not vars(wrapper)["_drop_last"]
        self._stored_filling: Any = None
        self._given = 0
        self._was_over = False

    def batches(self, start: Start, epoch: int, own_passes: int) -> Iterator[Any]:
        wrapper = self._wrapper
        if self._was_over and not self.is_read_again:  # it takes a loader without batches for an error
            wrapper.set_epoch(wrapper.iteration)
            start()
            return
        behind = self._skipped + self._given if self._is_resumed and self.is_read_again else 0
        batches: Any = super().batches(start, epoch, own_passes)
        with filled_as_stored(wrapper, self._stored_filling), closing(batches):
            for batch in islice(batches, behind, None):
                self._given += 1
                yield batch

    def pulled_for(self, batches: int) -> int:
        wrapper = self._wrapper
        for_each = 1 if wrapper.split_batches or wrapper.submesh_tp else wrapper.state.num_processes
        return super().pulled_for(batches) * for_each

    def state_dict(self, batches: int) -> Any:
        is_over = self._wrapper.end_of_dataloader and batches == self._given
        return super().state_dict(batches) | {"filling": self._stored_filling, "batches": batches, "is_over": is_over}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        if state:
            self._stored_filling = state["filling"] if self.is_read_again else None
            self.is_read_again &= self._stored_filling is None
            self._given = state["batches"]
            self._was_over = state["is_over"]


def unwrapped(given: Any) -> tuple[Unwrapped, Callable[[Iterator[Any]], Iterator[Any]]]:
    """The loader, and what shows its batches in the progress bar that it came in."""
    if is_from(("tqdm",), "tqdm", given) and given.iterable is not None:
        return unwrapped(given.iterable)[0], lambda batches: _around(given, "iterable", lambda: batches)
    if is_dispatcher(given):
        return _Dispatcher(given), iter
    if is_from(("accelerate",), "DataLoaderShard", given):
        return _Accelerate(given), iter
    return (_Fabric if fabric.is_fabric_loader(given) else Unwrapped)(given), iter


def _around(wrapper: Any, name: str, start: Start) -> Iterator[Any]:
    """Iterates the wrapper, whose attribute of that name is a stand-in until the wrapper has asked it for batches."""
    attributes = vars(wrapper)
    inner = attributes[name]

    def start_instead() -> Iterator[Any]:
        attributes[name] = inner
        return start()

    attributes[name] = StandIn(inner, start_instead)
    try:
        yield from wrapper
    finally:
        attributes[name] = inner


def samplers_of(holder: Any) -> list[Any]:
    """From the outermost to the innermost. One that has `set_epoch` is left to tell those within it."""
    found: dict[int, Any] = {}
    for name in _SAMPLER_ATTRIBUTES:
        if (sampler := attributes_of(holder).get(name)) is not None and sampler is not holder:
            inner = [] if hasattr(sampler, "set_epoch") else samplers_of(sampler)
            found |= {id(item): item for item in (sampler, *inner)}
    return list(found.values())


def lasting_parts_of(loader: Any) -> list[Any]:
    """Those that carry something from pass to pass, and that a new loader may be built around."""
    is_stream = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return [loader, *samplers_of(loader), *([loader.dataset] if is_stream else [])]


def rank_of_samplers(loader: Any) -> int | None:
    """Which share of the data they take. Tensor-parallel peers take the same."""
    for sampler in samplers_of(loader):
        if isinstance(sampler, DistributedSampler):
            return sampler.rank
        if is_from(("accelerate",), "BatchSamplerShard", sampler):
            return sampler.process_index
    return None
