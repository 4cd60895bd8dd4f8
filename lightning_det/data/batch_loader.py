"""A copy of the user's DataLoader, with the same workers and options, that loads finished batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_det.data.worker_signals import outlast_stop_signals


def defined_by(loader: Any, method: str) -> str:
    """The package whose class gives `loader` this method."""
    owner = next(kind for kind in type(loader).__mro__ if method in vars(kind))
    return owner.__module__.partition(".")[0]


def _unchanged(batch: Any) -> Any:
    return batch


@dataclass
class _WorkerStart:
    users_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        outlast_stop_signals()
        worker: Any = get_worker_info()
        keyed = worker.dataset
        object.__setattr__(worker, "dataset", keyed.source)  # the user's code expects its own dataset here
        keyed.start_worker(lambda: self.users_init and self.users_init(worker_id))


class BatchLoader:
    def __init__(self, loader: DataLoader, dataset: Any, sampler: Any) -> None:
        own_iterator = defined_by(loader, "_get_iterator") not in ("torch", "torchdata")
        self._loader = object.__new__(type(loader) if own_iterator else DataLoader)
        self._worker_seeds = torch.Generator()
        vars(self._loader).update(
            vars(loader),
            dataset=dataset,
            sampler=sampler,
            batch_sampler=None,
            batch_size=None,
            drop_last=False,
            collate_fn=_unchanged,
            generator=self._worker_seeds,
            worker_init_fn=_WorkerStart(loader.worker_init_fn),
            _iterator=None,
        )

    def start(self, worker_key: int) -> Iterator[Any]:
        self._worker_seeds.manual_seed(worker_key)
        return DataLoader.__iter__(self._loader)

    def stop_workers(self) -> None:
        iterator: Any = self._loader._iterator
        self._loader._iterator = None
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()
