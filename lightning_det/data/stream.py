"""Streams and plain iterables: resumed by their own `state_dict` where they have one, and otherwise replayed."""

from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Sampler
from tqdm.auto import tqdm

from lightning_det.data.batch_loader import BatchLoader
from lightning_det.data.drift import Drift
from lightning_det.data.keying import PassKeys
from lightning_det.data.loader import Cursor, KeyedLoader, Site
from lightning_det.data.stream_reader import Batching, Parcel, Share, StreamReader, has_state
from lightning_det.objects.search import find

_SHOWN_FROM_BATCHES = 2


class StreamLoader(KeyedLoader):
    """`cursor.stream` holds the worker that gave the last batch, and each worker's share."""

    def __init__(self, loader: Any, site: Site, source: Any = None) -> None:
        """`source` is the iterable to read in this process; without one, `loader` is a DataLoader over a stream."""
        super().__init__(loader, site)
        notes_state = site.stage == "train"
        if source is None:
            roots = {"generator": loader.generator, "dataset": loader.dataset, "collate_fn": loader.collate_fn}
            batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
            self._reader = StreamReader(loader.dataset, roots, batching, notes_state=notes_state)
            self.batch_loader = BatchLoader(loader, self._reader, loader.sampler)
            self.workers: int = loader.num_workers
        else:
            roots = {"generator": getattr(loader, "generator", None), "loader": loader}
            self._reader = StreamReader(source, roots, Batching(), notes_state=notes_state)
            self.workers = 0
        if self.workers:
            self._reader.moment.share_memory_()
        stream = loader.dataset if source is None else loader
        self._one_shot = isinstance(stream, Iterator) and not has_state(stream) and not self.workers
        self._earlier_passes: tuple[tuple[int, int, int], ...] = ()
        holders = {"stream": stream, **find({"stream": stream}, (IterableDataset, Sampler))}
        data = loader.dataset if isinstance(loader, DataLoader) else None
        self.drift = Drift({} if self._one_shot or has_state(stream) else holders, data)

    def roots(self) -> dict[str, Any]:
        return self._reader.roots

    @property
    def outlives_its_pass(self) -> bool:
        shares = self.cursor.stream["shares"] if self.cursor.stream else ()
        stateful = has_state(self._reader.source) or any(state is not None for _, _, state in shares)
        return self._one_shot or (stateful and (not self.workers or self.loader.persistent_workers))

    def move_to(self, cursor: Cursor) -> None:
        # An iterator goes on from epoch to epoch, so the way to its position leads through all earlier ones.
        passes = cursor.stream["earlier"] if cursor.stream else ()
        for epoch, turn, batches in passes[len(self._earlier_passes) :]:
            super().move_to(Cursor(epoch, turn))
            self._skip(iter(self), batches)
        super().move_to(cursor)

    def rewind(self, epoch: int) -> None:
        self._note_pass()
        super().rewind(epoch)

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self._note_pass()
        return super().__iter__()

    def _note_pass(self) -> None:
        if self._one_shot and self.cursor.offset:
            self._earlier_passes += (self.cursor[:3],)

    def _batches(self, keys: PassKeys) -> Generator[Any, None, None]:
        epoch, turn, offset, drift, stream = self.cursor
        processes = max(self.workers, 1)
        shares, resume, unaccounted = [Share()] * processes, {}, offset
        if stream:
            self._earlier_passes = stream["earlier"]
        if stream and len(stream["shares"]) == processes:
            shares, unaccounted = [Share(*share) for share in stream["shares"]], 0
            rounds = max(share.batches - share.state_at for share in shares)
            # PyTorch starts with worker 0, so those that have had their turn in this round skip once more.
            served = stream["worker"] + 1 if stream["worker"] + 1 < processes else 0
            resume = {worker: (share, rounds + (worker < served)) for worker, share in enumerate(shares)}
        self._reader.prepare(keys, resume)
        parcels: Iterator[Parcel] = (
            self.batch_loader.start(self._worker_key(keys)) if self.batch_loader else iter(self._reader)
        )
        replayed = sum(share.batches - share.state_at for share in shares)
        self._skip(parcels, sum(skips for _, skips in resume.values()), shown=replayed >= _SHOWN_FROM_BATCHES)
        self._skip(parcels, unaccounted)
        for parcel in parcels:
            assert parcel.share is not None
            known = parcel.share if parcel.share.state else shares[parcel.worker]
            shares[parcel.worker] = known._replace(batches=parcel.share.batches)
            offset += 1
            stream = {"worker": parcel.worker, "shares": tuple(map(tuple, shares)), "earlier": self._earlier_passes}
            self.cursor = Cursor(epoch, turn, offset, drift, stream)
            yield parcel.batch

    def _skip(self, batches: Iterator[Any], number: int, *, shown: bool = True) -> None:
        hidden = not (shown and number) or self.site.seeds.data_rank > 0
        for _ in tqdm(islice(batches, number), "Replaying the data stream", number, unit="batch", disable=hidden):
            pass
