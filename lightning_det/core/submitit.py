"""submitit's signal handler calls the job's `checkpoint`, requeues and exits. That must wait for a step's end."""

import signal
from typing import Any

from lightning_det.core.stops import Stops
from lightning_det.ranks.group import Ranks


class Requeue:
    def __init__(self, stops: Stops, ranks: Ranks) -> None:
        self._ranks = ranks
        self._stops = stops
        self._number = 0
        self._handler: Any = None
        self.is_handed_over = False

    def defer(self) -> None:
        """The signal is SIGUSR2, unless submitit was told another."""
        for number in signal.Signals:
            handler = signal.getsignal(number)
            if getattr(handler, "__qualname__", "") == "SignalHandler.checkpoint_and_try_requeue":
                self._number = number
                self._handler = handler
                self._stops.take_over(number)

    @property
    def is_due(self) -> bool:
        """Whether the signal has reached this rank."""
        return self._number in self._stops.received and not self.is_handed_over

    def hand_over(self) -> BaseException:
        """Called on all ranks between steps. Gives what each is to raise, so that they can still save together.

        submitit acts in a job's first task alone. It raises SystemExit after a requeue, or an error if it makes none.
        """
        self.is_handed_over = True
        ending: BaseException = SystemExit()
        if self._ranks.rank == 0 and self._handler:
            try:
                self._handler(self._number, None)
            except BaseException as raised:
                ending = raised
        self._ranks.exchange(None)  # the first rank to exit may have the others killed
        return ending

    def pass_on_late_signal(self) -> None:
        """For a signal that no boundary between steps has followed."""
        if self.is_due:
            self.is_handed_over = True
            self._handler(self._number, None)
