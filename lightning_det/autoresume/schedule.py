"""When a save is due: after so many steps or so much time, and after a signal that the program handles itself."""

import signal
import threading
import time
from typing import Any

from lightning_det.core.job_options import Interval
from lightning_det.core.stops import Stops
from lightning_det.ranks.group import Ranks
from lightning_det.ranks.poll import Poll
from lightning_det.state.user.signal_handlers import SIGNALS


class Schedule:
    def __init__(self, interval: Interval, ranks: Ranks) -> None:
        self._interval = interval
        self._poll = Poll(ranks, in_every_step=False)
        self._step: int | None = None  # of the latest save, or of the start
        self._time = 0.0
        self._watchers: dict[int, _Watcher] = {}
        self._has_unsaved_signal = False
        self.has_had_signal = False

    def start(self, step: int, stops: Stops) -> None:
        """Called once the program's signal handlers are in place. Those of `stops` lead to a save anyway."""
        if self._step is not None:
            return
        self.restart(step)
        if threading.current_thread() is not threading.main_thread():
            return
        for number in SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and handler not in (stops.receive, signal.default_int_handler):
                self._watchers[number] = _Watcher(self, handler)
                signal.signal(number, self._watchers[number])

    def restart(self, step: int) -> None:
        """Called after a save, so that slow saves still leave time for training."""
        self._step = step
        self._time = time.monotonic()
        self._has_unsaved_signal = False

    def note_signal(self) -> None:
        self.has_had_signal = True
        self._has_unsaved_signal = True

    def is_due(self, step: int) -> bool:
        """Called on all ranks once a batch. They have their own clocks and signals, and get the same answer."""
        assert self._step is not None
        steps, seconds = self._interval
        wanted = self._has_unsaved_signal or 0 < seconds <= time.monotonic() - self._time
        is_agreed = self._poll.count_step() and self._poll.answers(wanted)[0]
        return bool(is_agreed or (steps and step // steps > self._step // steps))

    def close(self) -> None:
        for number, watcher in self._watchers.items():
            handler = watcher.signal_handlers[0]
            if signal.getsignal(number) is watcher:
                signal.signal(number, handler)


class _Watcher:
    def __init__(self, schedule: Schedule, handler: Any) -> None:
        self._schedule = schedule
        self.signal_handlers = [handler]  # under this name, `ids_within_reach` finds the flags that it sets

    def __call__(self, number: int, frame: Any) -> None:
        self._schedule.note_signal()
        self.signal_handlers[0](number, frame)
