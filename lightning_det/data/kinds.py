"""Picks the way to resume a loader, and names the loaders that no way makes exact."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from lightning_det.data.entropy import entropy_in
from lightning_det.data.indexed import IndexedLoader
from lightning_det.data.loader import ResumableLoader, Surroundings, iterated_by
from lightning_det.data.streams.loader import StreamLoader
from lightning_det.objects.search import find


def resumable(loader: Any, number: int, surroundings: Surroundings) -> ResumableLoader:
    """A DataLoader with an iterator of its own may drop or merge batches, so it counts as a stream."""
    is_indexed = iterated_by(loader) <= {"torch", "torchdata"} and not _is_stream(loader.dataset)
    return (IndexedLoader if is_indexed else StreamLoader)(loader, number, surroundings)


def _is_stream(dataset: Any) -> bool:
    # PyTorch seeds a DataPipe only where it sees one.
    return isinstance(dataset, IterableDataset | MapDataPipe)


def limits_of(loader: Any, model: Any, warn: Callable[[str], None]) -> list[tuple[str, str]]:
    """Why it cannot be resumed exactly, each cause with its way out. Of what only keeps it from repeating, it warns."""
    limits = [(cause, "Change that to have resumes exact.") for cause in filter(None, [inexact_because(loader)])]
    for entropy in entropy_in(loader, model):
        cause = f"{entropy.what} from a seed that seems to come from the clock or the system"
        if entropy.spoils_resume:
            limits.append((cause, entropy.way_out))
        else:
            warn(f"{cause}, so a new run will not repeat this one. {entropy.way_out}.")
    return limits


def inexact_because(loader: Any) -> str | None:
    for found in find({"loader": loader}, DataLoader).values():
        if found.num_workers > 1 and not getattr(found, "in_order", True):
            return "a DataLoader has in_order=False, so its batches arrive in the order of the workers' timing"
    return None
