"""Stop signals. A handler only notes its signal, and the ranks agree between steps on where to act on it."""

import signal
import threading
import time
from typing import Any

from lightning_det.ranks.group import Ranks
from lightning_det.ranks.poll import Poll

# Launchers pass on a signal that the rank has also got by itself. Within this time, it is the same signal.
_ECHO_SECONDS = 0.2


class Stops:
    def __init__(self, ranks: Ranks, *, asks_in_every_step: bool) -> None:
        self.poll = Poll(ranks, in_every_step=asks_in_every_step)
        self.received: dict[int, float] = {}  # when each signal first reached this rank
        self.came_again = False  # since the ranks agreed
        self.has_stopped_all_ranks = False  # at one step, so that they can still save together
        self._agreed_at: float | None = None
        self._replaced_handlers: dict[int, Any] = {}

    def catch(self, number: int) -> None:
        """A handler of the script's own stays."""
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if signal.getsignal(number) is default:
            self.take_over(number)

    def take_over(self, number: int) -> None:
        """Python lets only the main thread install a handler."""
        if threading.current_thread() is threading.main_thread():
            self._replaced_handlers[number] = signal.signal(number, self.receive)

    def release(self) -> None:
        """Puts the earlier handlers back, except where others have been installed since."""
        for number, handler in self._replaced_handlers.items():
            if signal.getsignal(number) == self.receive:
                signal.signal(number, handler)

    def receive(self, number: int, frame: Any = None) -> None:
        """A second Ctrl-C interrupts a step, but no signal interrupts a stop that is under way."""
        now = time.monotonic()
        first_at = self.received.setdefault(number, now)
        if self._agreed_at is not None:
            self.came_again |= now >= self._agreed_at + _ECHO_SECONDS
        elif number == signal.SIGINT and now >= first_at + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def agreed(self) -> bool:
        """Called on all ranks once a step. From some step after a signal to any of them, it is true on all."""
        if self._agreed_at is None and self.poll.count_step() and self.poll.answers(bool(self.received))[0]:
            self.begin()
        return self._agreed_at is not None

    def begin(self) -> None:
        """The ranks have agreed to act on a signal."""
        self._agreed_at = time.monotonic()

    def wait_out_echo(self) -> None:
        """Waits until a launcher's repeat of the signal would have come, so that it interrupts no later step."""
        if self._agreed_at is not None:
            time.sleep(max(self._agreed_at + _ECHO_SECONDS - time.monotonic(), 0))

    def go_on(self) -> None:
        """The signal has been dealt with and training goes on, as after a request for a requeue."""
        self._agreed_at = None
        self.came_again = False
