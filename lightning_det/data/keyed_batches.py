"""Loads one map-style batch under its key, in whichever process is asked."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, default_convert
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from lightning_det.data.keying import PassKeys
from lightning_det.objects.keys import derive
from lightning_det.objects.rngs import Rngs, preserved, seed
from lightning_det.objects.search import RngSearch

Task = tuple[PassKeys, int, Any]  # the pass's keys, the batch's number and its indices

_LEAVES = frozenset({Tensor, np.ndarray, bool, int, float, str})
_SEQUENCES = frozenset({list, tuple})


class KeyedBatches(Dataset):
    def __init__(self, loader: DataLoader) -> None:
        self.source = loader.dataset
        self._fetcher = _MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)
        self._moment: int | None = None
        self._private: Rngs = {}
        self._search = RngSearch()
        self._may_draw = loader.collate_fn is not default_collate or not _only_indexes_tensors(loader.dataset)
        self._is_list = type(loader.dataset) is list and loader.collate_fn in (default_collate, default_convert)

    def roots(self) -> dict[str, Any]:
        return {"dataset": self.source, "collate_fn": self._fetcher.collate_fn}

    def search_rngs_again(self) -> None:
        self._moment = None

    def start_worker(self, users_init: Callable[[], Any]) -> None:
        self.search_rngs_again()
        users_init()

    def __getitem__(self, task: Task) -> Any:
        keys, _, indices = task
        if not self._may_draw or (self._is_list and self._lists_plain_data(indices)):
            return self._fetcher.fetch(indices)
        if keys.moment == self._moment:
            return self._load(*task)
        self._moment = keys.moment
        self._private = self._search.rngs(self.roots())
        batch = self._load(*task)
        known = self._private
        self._private = self._search.rngs(self.roots())
        # A generator that the dataset made on first use has served this batch without a key.
        if keys.seeds.rules.remade_rngs_are_keyed:
            has_new = any(known.get(name) is not rng for name, rng in self._private.items())
        else:
            has_new = not self._private.keys() <= known.keys()
        return self._load(*task) if has_new else batch

    def _lists_plain_data(self, indices: Any) -> bool:
        """Loading such samples from a list runs none of the user's code, so it cannot draw."""
        if not self._fetcher.auto_collation:
            return _are_plain([self.source[indices]])
        return type(indices) is list and _are_plain([self.source[index] for index in indices])

    def _load(self, keys: PassKeys, number: int, indices: Any) -> Any:
        shared = keys.global_rngs()
        with preserved([*shared.values(), *self._private.values()]):
            subkeys = keys.augmentation(shared, number)
            for name, rng in shared.items():
                seed(rng, subkeys[name])
            for name, rng in self._private.items():
                seed(rng, derive(keys.of_private(name), keys.seeds.data_rank, number))
            return self._fetcher.fetch(indices)


def _only_indexes_tensors(dataset: Any) -> bool:
    """Such a dataset cannot draw. It mostly feeds small models, whose steps seeding would slow noticeably."""
    if "__getitems__" in getattr(dataset, "__dict__", ()):
        return False
    if type(dataset) is Subset:
        return type(dataset.indices) in (list, range, Tensor) and _only_indexes_tensors(dataset.dataset)
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(tensor) is Tensor for tensor in tensors)


def _are_plain(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    if kinds <= _SEQUENCES and values:
        return _are_plain(list(chain.from_iterable(values)))
    if kinds == {dict}:
        return _are_plain(list(chain.from_iterable(map(dict.values, values))))
    return kinds <= _LEAVES
