"""The number of a job's next fit. Under the command, a script counts on from where the one before it has ended."""

import os
import sys
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

from lightning_det.autoresume import files, variables

_FILE = "count.json"


def first_fit(folder: Path) -> int:
    """Of a script that begins now."""
    start = os.environ.get(variables.START)
    stored = files.read_json(folder / _FILE) if start else None
    return stored["fits"] if stored and stored.get("start") == start else 0


class FitCount:
    def __init__(self, folder: Path) -> None:
        import torch  # each process of the command imports this file as it starts

        self._path = folder / _FILE
        self._start = os.environ.get(variables.START)
        # In shared memory, as each fit may run in ranks that are spawned for it.
        self._passed = torch.tensor(first_fit(folder), device="cpu").share_memory_()
        self._has_finished = torch.tensor(False, device="cpu").share_memory_()  # this process's latest fit
        if self._start:
            Finalize(None, self._hand_on, exitpriority=0)  # unlike atexit, it serves a child of multiprocessing too

    @property
    def next(self) -> int:
        return int(self._passed)

    def go_to(self, number: int) -> None:
        self._passed.fill_(number)

    def pass_fit(self, *, has_finished: bool) -> None:
        """Only rank 0 comes here."""
        self._passed += 1
        self._has_finished.fill_(has_finished)

    def _hand_on(self) -> None:
        """Not after a stop or an error: a launcher may start the script again, which must then find its own fits."""
        if self._has_finished and not hasattr(sys, "last_value"):
            with suppress(OSError):  # the next script is then refused as another
                files.write_json(self._path, {"start": self._start, "fits": self.next})
