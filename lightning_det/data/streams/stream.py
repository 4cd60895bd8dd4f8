"""The user's iterable, and what is known of it from pass to pass."""

import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import threading
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_det.data.loader import TRAIN, Surroundings, iterated_by
from lightning_det.data.object_state import ObjectState
from lightning_det.data.streams.cycling import Cycling
from lightning_det.data.streams.own_state import has_state
from lightning_det.data.streams.workers import Workers
from lightning_det.data.streams.wrapped import parts_within
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.members import attributes_of
from lightning_det.objects.search import find, walk

# What is read from these cannot be read again.
_CHANNELS = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.connection.Connection,
    socket.socket,
)


class Stream:
    def __init__(self, loader: Any, name: str, surroundings: Surroundings) -> None:
        self.loader = loader
        self.name = name
        self.surroundings = surroundings
        self.is_training = surroundings.stage == TRAIN
        roots = {"loader": loader}
        skipped = [surroundings.model]
        self.state = ObjectState(roots | parts_within(loader), skipped, surroundings.run)

        is_plain_loader = iterated_by(loader) == {"torch"} and not has_state(loader)
        # The object whose `state_dict`, if it has one, tells the position in the main process.
        self.source = loader.dataset if is_plain_loader and not loader.num_workers else loader
        self.state_is_in_workers = (
            is_plain_loader and loader.num_workers > 0 and has_state(loader.dataset) and self.is_training
        )
        self.workers = [
            Workers(inner, surroundings, sends_own_state=self.state_is_in_workers and inner is loader)
            for inner in find(roots, DataLoader, skipped).values()
            if inner.num_workers > 0
        ]
        # A loaded state counts as right once two batches from each worker match their digests.
        self.batches_to_confirm = 2 * sum(self.worker_counts()) or 1

        shows_position = has_state(loader) or (attributes_of(loader) and not isinstance(loader, _BaseDataLoaderIter))
        self.is_an_iterator = is_opaque_iterator(loader) and not shows_position
        self.cycling = Cycling(loader, surroundings)
        self.reads_model = any(value is surroundings.model for _, value, _ in walk(roots))
        self.holds_a_channel = bool(find(roots, _CHANNELS, skipped))
        self.threads = set(find(roots, threading.Thread, skipped).values())
        self.draws_in_threads = False

    def parts(self) -> list[Any]:
        parts = [self.loader, *parts_within(self.loader).values()]
        if isinstance(self.loader, DataLoader):
            parts.append(self.loader.dataset)
        return parts

    def hidden_iterators(self) -> dict[Any, Any]:
        """The iterators in the stream whose position neither an attribute nor a `state_dict` shows."""
        return {} if has_state(self.source) else self.state.iterators()

    def worker_counts(self) -> list[int]:
        return [workers.count for workers in self.workers]

    def stop_workers(self) -> None:
        for workers in self.workers:
            workers.stop()
