"""Picks the way to resume a loader, and names the loaders that no way makes exact."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from lightning_det.data.indexed import IndexedLoader
from lightning_det.data.loader import ResumableLoader, Surroundings
from lightning_det.data.streams.loader import StreamLoader
from lightning_det.data.streams.workers import iterated_by
from lightning_det.objects.search import find


def resumable(loader: Any, number: int, surroundings: Surroundings) -> ResumableLoader:
    """A DataLoader with an iterator of its own may drop or merge batches, so it counts as a stream."""
    is_indexed = iterated_by(loader) <= {"torch", "torchdata"} and not _is_stream(loader.dataset)
    return (IndexedLoader if is_indexed else StreamLoader)(loader, number, surroundings)


def _is_stream(dataset: Any) -> bool:
    # PyTorch seeds a DataPipe only where it sees one.
    return isinstance(dataset, IterableDataset | MapDataPipe)


def inexact_because(loader: Any) -> str | None:
    for found in find({"loader": loader}, DataLoader).values():
        if found.num_workers > 1 and not getattr(found, "in_order", True):
            return "a DataLoader has in_order=False, so its batches arrive in the order of the workers' timing"
    return None
