"""`loop.stop_requested`. Reading it is no collective, since the ranks agree on the answer before a step begins."""

import signal
from collections.abc import Callable

import torch

from lightning_det.core.stops import Stops
from lightning_det.loop.position import LoopPosition
from lightning_det.ranks.group import Ranks

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


class StopRequest:
    def __init__(self, ranks: Ranks, position: LoopPosition, device: torch.device) -> None:
        self.answer = False
        self._stops = Stops(ranks, asks_in_every_step=False)
        self._position = position
        self._decides_alone = ranks.size == 1
        self._is_asking_cheap = device.type == "cpu"  # elsewhere the answer has to wait for the device
        self._is_catching = False
        self._step_of_answer: int | None = None

    def read(self) -> bool:
        """All reads in one step agree, or a script could pass over its save and then leave."""
        if not self._is_catching:
            self._is_catching = True
            for number in _SIGNALS:
                self._stops.catch(number)
        step = self._position.step if self._position.batch_begun else None
        if self._decides_alone and (step is None or step != self._step_of_answer):
            self.answer = bool(self._stops.received)
            self._step_of_answer = step
        return self.answer

    def agree(self, all_ranks_come: Callable[[], bool]) -> None:
        """Called on all ranks before each step. A pass may have another length on each, so it needs a roll call."""
        poll = self._stops.poll
        if self._decides_alone or self.answer or not poll.count_step():
            return
        is_in_pass = self._position.counts.is_in_pass
        if is_in_pass and not all_ranks_come():
            self._decides_alone = True
            return
        has_signal, is_catching = poll.answers(bool(self._stops.received), self._is_catching)
        self.answer = bool(has_signal)
        # A script first reads in its first step, so the question before that step tells nothing yet.
        if self._is_asking_cheap and not is_in_pass and (is_catching or not self._position.steps_outside_passes):
            poll.ask_in_next_step()

    def close(self) -> None:
        self._stops.release()
