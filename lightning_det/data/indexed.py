"""Map-style loading: an order from one key, each batch from another, and a resume that only skips indices."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, Subset, TensorDataset, default_collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from lightning_det.data.batch_loader import BatchLoader
from lightning_det.data.drift import Drift
from lightning_det.data.keying import PassKeys
from lightning_det.data.loader import Cursor, KeyedLoader, Site
from lightning_det.objects.generators import Generators, Lane, preserved, seed, seed_by_name
from lightning_det.objects.keys import derive
from lightning_det.objects.search import attributes_of, find_generators, walk

# These samplers read nothing that training changes, so drawing ahead is invisible and saves switching generators.
_PREDICTABLE_PACKAGES = ("torch.", "torchdata.", "lightning_fabric.", "lightning.fabric.")
_BATCHES_AHEAD = 64

Task = tuple[PassKeys, int, Any]


class KeyedBatches(Dataset):
    """Loads and collates one batch under its key, in whichever process is asked."""

    def __init__(self, loader: DataLoader) -> None:
        self.source = loader.dataset
        self._fetcher = _MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)
        self._moment: int | None = None
        self._private: Generators = {}
        self._may_draw = loader.collate_fn is not default_collate or not _only_indexes_tensors(loader.dataset)

    def roots(self) -> dict[str, Any]:
        return {"dataset": self.source, "collate_fn": self._fetcher.collate_fn}

    def start_worker(self, users_init: Callable[[], Any]) -> None:
        self._moment = None
        users_init()

    def __getitem__(self, task: Task) -> Any:
        if not self._may_draw:
            return self._fetcher.fetch(task[2])
        if task[0].moment == self._moment:
            return self._load(*task)
        self._moment = task[0].moment
        self._private = find_generators(self.roots())
        batch = self._load(*task)
        known, self._private = self._private, find_generators(self.roots())
        # A generator that the dataset made on first use has served this batch without a key.
        return batch if self._private.keys() <= known.keys() else self._load(*task)

    def _load(self, keys: PassKeys, number: int, indices: Any) -> Any:
        shared = keys.global_generators()
        with preserved([*shared.values(), *self._private.values()]):
            seed_by_name(shared, keys.augmentation(number))
            for name, generator in self._private.items():
                seed(generator, derive(keys.of_private(name), keys.seeds.data_rank, number))
            return self._fetcher.fetch(indices)


def _only_indexes_tensors(dataset: Any) -> bool:
    """Such a dataset runs no user code, and feeds the small models on which switching generators would show."""
    if "__getitems__" in getattr(dataset, "__dict__", ()):
        return False
    if type(dataset) is Subset:
        return type(dataset.indices) in (list, range, Tensor) and _only_indexes_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(type(tensor) is Tensor for tensor in dataset.tensors)


class _Tasks:
    """The batch loader's sampler. PyTorch may ask for its iterator twice, and must get the same pass."""

    def __init__(self) -> None:
        self.current: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.current


class IndexedLoader(KeyedLoader):
    batch_loader: BatchLoader

    def __init__(self, loader: DataLoader, site: Site) -> None:
        super().__init__(loader, site)
        self._dataset = KeyedBatches(loader)
        self._tasks = _Tasks()
        self.batch_loader = BatchLoader(loader, self._dataset, self._tasks)
        self._sampler = loader._index_sampler
        self._samplers = _samplers_within(self._sampler)
        self.drift = Drift(self._samplers, loader.dataset)

    def roots(self) -> dict[str, Any]:
        return {"generator": self.loader.generator, **self._dataset.roots(), "sampler": self._sampler}

    def cursor_after(self, epoch: int, batches: int) -> Cursor:
        length = _length(self._sampler) or batches + 1
        turn = max(batches - 1, 0) // length
        return Cursor(epoch, turn, batches - turn * length)

    def _batches(self, keys: PassKeys) -> Generator[Any, None, None]:
        epoch, turn, skipped, drift, _ = self.cursor
        self._tasks.current = self._order(keys, skipped)
        for offset, batch in enumerate(self.batch_loader.start(self._worker_key(keys)), skipped + 1):
            self.cursor = Cursor(epoch, turn, offset, drift)
            yield batch

    def _order(self, keys: PassKeys, skipped: int) -> Iterator[Task]:
        samplers = self._samplers.values()
        order = keys.order(sliced_by_rank=any(isinstance(sampler, DistributedSampler) for sampler in samplers))
        shared, private = keys.global_generators(), find_generators(self.roots())
        lane_keys = {name: derive(order, name) for name in shared}
        lane_keys |= {name: derive(keys.of_private(name), "order") for name in private}
        lane = Lane(shared | private, lane_keys)
        predictable = all(type(sampler).__module__.startswith(_PREDICTABLE_PACKAGES) for sampler in samplers)
        length = _length(self._sampler)
        with lane.running():
            indices = iter(self._sampler)
            deque(islice(indices, skipped), maxlen=0)
        number = skipped
        while True:
            # Asking past the last batch runs the sampler's own ending, as prefetching workers would.
            wanted = _BATCHES_AHEAD if predictable else 2 if number + 1 == length else 1
            with lane.running():
                drawn = [list(batch) if type(batch) is list else batch for batch in islice(indices, wanted)]
            for batch in drawn:
                yield keys, number, batch
                number += 1
            if len(drawn) < wanted:
                return


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


def _samplers_within(sampler: Any) -> dict[str, Any]:
    """Any iterable may serve as a sampler, so those that are no `Sampler` are known by their attribute's name."""
    return {
        name: value
        for name, value, _ in walk({"sampler": sampler})
        if isinstance(value, Sampler) or (name.endswith("sampler") and attributes_of(value))
    }
