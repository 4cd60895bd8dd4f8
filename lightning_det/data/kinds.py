"""Picks the way to key a loader, and names the loaders that no way makes exact."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from lightning_det.data.batch_loader import defined_by
from lightning_det.data.indexed import IndexedLoader
from lightning_det.data.loader import KeyedLoader, Site
from lightning_det.data.stream import StreamLoader
from lightning_det.data.stream_reader import has_state
from lightning_det.objects.keys import derive
from lightning_det.objects.search import find, find_generators


def keyed(loader: Any, site: Site) -> KeyedLoader:
    if not _can_be_copied(loader):
        return StreamLoader(loader, site, source=loader)
    inner = StreamLoader(loader, site) if isinstance(loader.dataset, IterableDataset) else IndexedLoader(loader, site)
    return _SubclassLoader(inner) if _iterates_its_own_way(loader) else inner


def inexact_because(loader: Any) -> str | None:
    for found in find({"loader": loader}, DataLoader).values():
        if found.num_workers > 1 and not getattr(found, "in_order", True):
            return "a DataLoader has in_order=False, so its batches arrive in the order of the workers' timing"
        if found.persistent_workers and not (found is loader and _can_be_copied(loader)):
            return f"a {type(loader).__name__} keeps persistent workers whose generators are out of reach"
    return None


def _iterates_its_own_way(loader: Any) -> bool:
    return any(defined_by(loader, method) not in ("torch", "torchdata") for method in ("__iter__", "_get_iterator"))


def _can_be_copied(loader: Any) -> bool:
    # PyTorch shards and seeds a DataPipe only where it sees one, and torchdata's subclasses need its iterator.
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    from_torchdata = any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)
    return not (from_torchdata and _iterates_its_own_way(loader))


class _SubclassLoader(StreamLoader):
    """A DataLoader with an iterator of its own may drop or merge batches, so it is replayed like a stream."""

    def __init__(self, inner: KeyedLoader) -> None:
        self._inner = inner
        super().__init__(inner.loader, inner.site, source=_OwnIteration(inner, self))
        keyed_within = set(map(id, find_generators(inner.roots()).values()))
        own = find_generators({"loader": inner.loader}).items()
        self._reader.roots = {name: generator for name, generator in own if id(generator) not in keyed_within}

    def roots(self) -> dict[str, Any]:
        return self._inner.roots() | self._reader.roots

    def close(self) -> None:
        self._inner.close()


class _OwnIteration:
    """Runs the subclass's `__iter__` on the user's object, with keyed batches where it asks PyTorch for them."""

    def __init__(self, inner: KeyedLoader, outer: KeyedLoader) -> None:
        self._inner, self._outer, self._loader = inner, outer, inner.loader
        if has_state(self._loader):
            self.state_dict, self.load_state_dict = self._loader.state_dict, self._loader.load_state_dict

    @contextmanager
    def _lent(self) -> Iterator[None]:
        attributes, persistent = vars(self._loader), self._loader.persistent_workers
        attributes.update(_get_iterator=self._inner.__iter__, persistent_workers=False)
        try:
            yield
        finally:
            del attributes["_get_iterator"]
            attributes["persistent_workers"] = persistent

    def __iter__(self) -> Iterator[Any]:
        self._inner.rewind(derive(*self._outer.cursor[:2]))
        with self._lent():
            batches = iter(self._loader)
        while True:
            with self._lent():
                batch = next(batches, self)
            if batch is self:
                return
            yield batch
