"""The workers of one DataLoader within a stream, as the main process sees them."""

import multiprocessing
import pickle
import queue
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_det.data.batch_loader import stop_workers
from lightning_det.data.loader import TRAIN, Surroundings
from lightning_det.data.object_state import ObjectState, Values
from lightning_det.data.streams.in_worker import Report, WorkerStart
from lightning_det.data.streams.stored import OwnState, PersistentWorkers, WorkerState
from lightning_det.data.worker_signals import worker_context

# The wait for a worker's report has no time limit. This often, it checks that the workers are still alive.
_SECONDS_BETWEEN_CHECKS = 0.5


class Workers:
    """Persistent workers keep their generators and their copy of the dataset between passes, and so report both."""

    def __init__(self, loader: DataLoader, surroundings: Surroundings, *, sends_own_state: bool) -> None:
        self._loader = loader
        self.count = loader.num_workers
        self.persist = loader.persistent_workers
        context = self._context()
        self._start = WorkerStart(
            have_drawn=context.RawValue("b", 0),
            pass_number=context.RawValue("q", 0),
            pass_seed=context.RawValue("q", 0) if surroundings.stage != TRAIN and self.persist else None,
            reports=context.Queue() if self.persist else None,
            sends_own_state=sends_own_state,
        )
        copied = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._in_main = ObjectState(copied, [surroundings.model], surroundings.run)
        self._seed = 0
        self._earlier_sampler_iterator: Any = None
        # Workers never see what the main process changes after their start, and those of a resume must not either.
        self._as_first_started: Values | None = None
        self._at_pass_start: dict[int, dict[int, WorkerState]] = {}  # by pass and worker
        self._latest_reports: dict[int, Report] = {}

    def _context(self) -> Any:
        return self._loader.multiprocessing_context or multiprocessing.get_context()

    @property
    def have_drawn(self) -> bool:
        return bool(self._start.have_drawn.value)

    @property
    def _are_running(self) -> bool:
        iterator = vars(self._loader).get("_iterator")
        return getattr(iterator, "_worker_init_fn", None) is self._start

    @contextmanager
    def instrumented(self) -> Iterator[None]:
        """Any workers that the loader starts within this block run `WorkerStart`."""
        attributes = vars(self._loader)
        replacements: dict[str, Any] = {"worker_init_fn": self._start, **worker_context(self._loader)}
        is_starting = self.persist and not self._are_running
        if is_starting:
            replacements["generator"] = torch.Generator().manual_seed(self._seed)
            self._start.tracked_paths = self._in_main.tracked_paths()
            self._start.ignored_paths = self._in_main.ignored_paths()
        earlier = self._as_first_started if is_starting else None
        originals = {name: attributes[name] for name in replacements}
        self._start.users_init = originals["worker_init_fn"]
        attributes.update(replacements)
        try:
            with self._in_main.temporarily(earlier) if earlier else nullcontext():
                yield
        finally:
            attributes.update(originals)

    def draw_seed(self) -> None:
        """Draws the seed of persistent workers in every pass, and keeps the first.

        PyTorch draws only in the pass that starts them. For a resume that is a later pass, whose draws would shift.
        """
        if self.persist:
            drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=self._loader.generator))
            self._seed = self._seed or drawn
            if self._start.pass_seed is not None:
                self._start.pass_seed.value = drawn

    def begin_pass(self) -> int:
        """Returns the pass's number."""
        is_started = self.persist and vars(self._loader).get("_iterator") is not None
        if is_started and not self._are_running:  # the user's code has started them, so they do not report
            self.restore(None)
        self._receive()
        self._earlier_sampler_iterator = self._sampler_iterator()
        self._start.pass_number.value += 1
        number = self._start.pass_number.value
        self._at_pass_start = {number: {}, number - 1: self._at_pass_start.get(number - 1, {})}
        return number

    def after_first_batch(self) -> None:
        self._start.own_states = {}  # the workers of later passes must not load them again
        if self.persist and self._are_running:
            self._as_first_started = self._as_first_started or self._in_main.values()

    @property
    def _have_begun_pass(self) -> bool:
        """A stream may start this loader late in its pass, or not at all."""
        return self._are_running and self._sampler_iterator() is not self._earlier_sampler_iterator

    def _sampler_iterator(self) -> Any:
        return getattr(vars(self._loader).get("_iterator"), "_sampler_iter", None)

    def _is_report_due(self) -> bool:
        reported = self._at_pass_start.get(self._start.pass_number.value, ())
        if len(reported) == self.count or not self._have_begun_pass:
            return False
        return all(worker.is_alive() for worker in vars(self._loader)["_iterator"]._workers)

    def _receive(self) -> None:
        """Takes in all reports, and waits for those of the present pass's start."""
        while self._start.reports:
            is_due = self._is_report_due()
            try:
                report: Report = pickle.loads(self._start.reports.get(is_due, _SECONDS_BETWEEN_CHECKS))
            except queue.Empty:
                if is_due:
                    continue
                return
            self._latest_reports[report.worker] = report
            if report.moment == "start" and report.pass_number in self._at_pass_start:
                self._at_pass_start[report.pass_number].setdefault(report.worker, report.state)

    def _stored(self, states: dict[int, WorkerState]) -> PersistentWorkers:
        return PersistentWorkers(seed=self._seed, carried=dict(states), as_first_started=self._as_first_started)

    def at_start_of(self, pass_number: int) -> PersistentWorkers | None:
        if not self.persist:
            return None
        self._receive()
        reported = self._at_pass_start.get(pass_number)
        return self._stored(reported) if reported else self.at_end()

    def at_end(self) -> PersistentWorkers | None:
        """None unless all workers have read the same pass to its end, and all their state can be stored."""
        self._receive()
        if not self._are_running:
            return self._stored(self._start.states)
        reports = self._latest_reports.values()
        passes = {(report.pass_number, report.passes) for report in reports}
        if len(reports) != self.count or len(passes) != 1:
            return None
        if not all(report.moment == "end" and report.state["is_whole"] for report in reports):
            return None
        return self._stored({report.worker: report.state for report in reports})

    def restore(self, stored: PersistentWorkers | None, own_states: dict[int, OwnState] | None = None) -> None:
        """Stops the workers. Those that are started next begin from these states."""
        self.stop()
        if self.persist:
            stop_workers(self._loader)
        self._seed = stored["seed"] if stored else 0
        self._as_first_started = stored["as_first_started"] if stored else None
        self._start.states = dict(stored["carried"]) if stored else {}
        self._start.own_states = dict(own_states or {})

    def stop(self) -> None:
        if self._are_running:
            stop_workers(self._loader)
            # A worker that is stopped in the middle of a report leaves the queue locked.
            self._start.reports = self._context().Queue() if self.persist else None
        self._as_first_started = None
        self._latest_reports = {}
