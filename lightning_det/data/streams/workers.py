"""The workers of one DataLoader within a stream, as the main process sees them."""

import multiprocessing
import pickle
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader

from lightning_det.data.batch_loader import stop_workers
from lightning_det.data.streams.carried import Carried
from lightning_det.data.streams.in_worker import WorkerStart
from lightning_det.objects.baseline import Baseline

# A worker reports as it begins a pass, so it is late only while it is still being started.
_SECONDS_TO_REPORT = 120


def iterated_by(loader: Any) -> set[str]:
    """The packages whose code makes a DataLoader's iterator."""
    if not isinstance(loader, DataLoader):
        return {""}
    owners = (
        next(kind for kind in type(loader).__mro__ if name in vars(kind)) for name in ("__iter__", "_get_iterator")
    )
    return {owner.__module__.partition(".")[0] for owner in owners}


class Workers:
    """Persistent ones carry their generators and their copy of the stream from pass to pass."""

    def __init__(self, loader: DataLoader, *, sends_parcels: bool, repeats_draws: bool) -> None:
        self._loader, self.count, self.persist = loader, loader.num_workers, loader.persistent_workers
        context: Any = loader.multiprocessing_context or multiprocessing.get_context()
        reports = context.Queue() if self.persist else None
        shared = context.RawValue("b", 0), context.RawValue("q", 0)
        self._start = WorkerStart(None, *shared, reports, sends_parcels, repeats_draws)
        self._in_main = Carried({"dataset": loader.dataset, "collate_fn": loader.collate_fn}) if self.persist else None
        self._when_started: Baseline | None = None
        self._at_pass_start: dict[int, dict[int, Any]] = {}
        self._latest: dict[int, tuple[int, int, str, Any]] = {}

    @property
    def have_drawn(self) -> bool:
        return bool(self._start.drew.value)

    @property
    def _are_running(self) -> bool:
        iterator = vars(self._loader).get("_iterator")
        return getattr(iterator, "_worker_init_fn", None) is self._start

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Workers that are started meanwhile report here."""
        attributes, start = vars(self._loader), self._start
        start.users_init, attributes["worker_init_fn"] = attributes["worker_init_fn"], start
        try:
            yield
        finally:
            attributes["worker_init_fn"] = start.users_init

    def begin_pass(self) -> int:
        self._receive()
        serial = self._start.serial.value = self._start.serial.value + 1
        self._at_pass_start = {serial: {}, serial - 1: self._at_pass_start.get(serial - 1, {})}
        return serial

    def note_first_batch(self) -> None:
        """What a resume gave the workers was for this one start."""
        self._start.marks = {}
        if self._in_main and self._are_running:
            self._when_started = self._when_started or self._in_main.baseline()

    def _receive(self, serial: int | None = None) -> None:
        """With `serial`, it waits until all have begun that pass."""
        with suppress(queue.Empty):
            while self._start.reports:
                is_due = serial is not None and len(self._at_pass_start.get(serial, range(self.count))) < self.count
                report = self._start.reports.get(is_due and self._are_running, _SECONDS_TO_REPORT)
                worker, of_pass, passes, moment, state = pickle.loads(report)
                self._latest[worker] = of_pass, passes, moment, state
                if moment == "start" and of_pass in self._at_pass_start:
                    self._at_pass_start[of_pass].setdefault(worker, state)

    def _stored(self, carried: dict[int, Any]) -> dict[str, Any]:
        """Workers never see what the main process has assigned since their start, but those of a resume would."""
        since = self._in_main.earlier_values(self._when_started) if self._in_main and self._when_started else {}
        return {"carried": dict(carried), "as_first_started": since | self._start.as_first_started}

    def at_start_of(self, serial: int) -> dict[str, Any] | None:
        self._receive(serial)
        return self._stored(self._at_pass_start.get(serial, {})) if self.persist else None

    def at_end(self) -> dict[str, Any] | None:
        """None unless all have read their last pass to its end, and have reported all that they carry."""
        self._receive(self._start.serial.value)
        if not self._are_running:
            return self._stored(self._start.carried)
        moments = {latest[:3] for latest in self._latest.values()}
        ended = len(self._latest) == self.count and len(moments) == 1 and moments.pop()[2] == "end"
        carried = {worker: latest[3] for worker, latest in self._latest.items()}
        return self._stored(carried) if ended and all(state["is_whole"] for state in carried.values()) else None

    def resume(self, stored: dict[str, Any] | None, marks: dict[int, Any], *, partial: bool) -> None:
        """For the workers that are started next."""
        self.stop()
        carried = stored["carried"] if stored else {}
        self._start.carried = {worker: state | {"with_partial": partial} for worker, state in carried.items()}
        self._start.as_first_started, self._start.marks = stored["as_first_started"] if stored else {}, marks

    def stop(self) -> None:
        if self._are_running:
            self._receive(self._start.serial.value)
            stop_workers(self._loader)
            # A worker that is stopped in the middle of a report leaves the queue locked.
            context: Any = self._loader.multiprocessing_context or multiprocessing.get_context()
            self._start.reports = context.Queue() if self.persist else None
        self._when_started, self._latest = None, {}
