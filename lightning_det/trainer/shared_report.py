"""Brings the report, and the error that stopped a run, from spawned or forked ranks to the process that began them."""

import mmap
import os
import pickle
import zlib
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch.multiprocessing import ProcessRaisedException

from lightning_det.ledger.report import Report

_ROOM_BYTES = 2**18


def is_spawning() -> bool:
    """Whether what is being pickled goes to a process that this one starts."""
    return get_spawning_popen() is not None


class SharedReport:
    """Lightning calls no hook in that process after a good run, so the ranks leave both in shared memory."""

    def __init__(self, report: Report | None = None) -> None:
        self._home = os.getpid()
        # A fork shares an anonymous map, and torch shares any tensor that it sends to a spawned process.
        self._memory = torch.frombuffer(mmap.mmap(-1, _ROOM_BYTES), dtype=torch.uint8)
        self.report = report or Report()
        self._raised: RuntimeError | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Only a spawned process can share the memory. In any other pickle it would be dead weight."""
        return vars(self) if is_spawning() else {"report": self.latest()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(SharedReport()) | state)

    def post(self, raised: RuntimeError | None) -> None:
        data = zlib.compress(pickle.dumps((self.report, raised)))
        if os.getpid() != self._home and len(data) <= _ROOM_BYTES:
            self._memory[: len(data)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def latest(self) -> Report:
        if os.getpid() == self._home and self._memory[0]:
            self.report, self._raised = pickle.loads(zlib.decompressobj().decompress(self._memory.numpy().data))
            self._memory.zero_()
        return self.report

    def raise_in_place_of(self, exception: BaseException, strategy: Any) -> None:
        """Torch reports a rank's error as text. Ours takes its place once Lightning has told everyone."""
        self.latest()
        error = self._raised
        self._raised = None
        if error is None or not isinstance(exception, ProcessRaisedException):
            return

        def teardown() -> None:
            del strategy.teardown
            strategy.teardown()
            raise error from None

        strategy.teardown = teardown
