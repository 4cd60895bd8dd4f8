"""A job's folder, as one process sees it: which of its fits comes next, and the lock that keeps other jobs out."""

import errno
import os
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch

from lightning_det.autoresume import variables
from lightning_det.autoresume.errors import FolderError
from lightning_det.core.messages import Messages

_folders: dict[str, "Folder"] = {}


class Folder:
    def __init__(self, path: str, fits_passed: torch.Tensor) -> None:
        self.path = Path(path)
        self.is_in_fit = False
        self._fits_passed = fits_passed  # in shared memory, as each fit may run in ranks that are spawned for it
        self._lock: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (_adopt, (str(self.path), self._fits_passed)) if get_spawning_popen() else (folder_at, (self.path,))

    @property
    def next_fit(self) -> Path:
        return self.path / f"fit-{int(self._fits_passed)}"

    def pass_fit(self) -> None:
        self._fits_passed += 1

    def lock(self, messages: Messages) -> None:
        """The system releases this kind of lock when its process dies, and a loader's workers do not inherit it."""
        import fcntl

        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path / variables.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise FolderError(
                    f"another job is running in {self.path}. Wait until it has ended, or give this one its own folder."
                ) from None
            messages.warn(f"cannot lock {self.path} ({error}), so nothing keeps a second job out of it.")
        self._lock = descriptor

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def folder_at(path: str | os.PathLike[str]) -> Folder:
    """A process has one object for each folder."""
    real = os.path.realpath(path)
    return _folders.get(real) or _adopt(real, torch.zeros((), dtype=torch.int64, device="cpu").share_memory_())


def has_saves(path: str) -> bool:
    return any(Path(path).glob("fit-*/*-step-*.ckpt"))


def _adopt(path: str, fits_passed: torch.Tensor) -> Folder:
    _folders[path] = Folder(path, fits_passed)
    return _folders[path]
