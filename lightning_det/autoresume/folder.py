"""A job's folder, as one process sees it: which of its fits comes next, and the lock that keeps other jobs out."""

import errno
import os
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from lightning_det.autoresume import variables
from lightning_det.autoresume.counting import FitCount
from lightning_det.autoresume.errors import FolderError
from lightning_det.core.messages import Messages

_folders: dict[str, "Folder"] = {}


class Folder:
    def __init__(self, path: str, count: FitCount) -> None:
        self.path = Path(path)
        self.is_in_fit = False
        self.count = count
        self._lock: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (_adopt, (str(self.path), self.count)) if get_spawning_popen() else (folder_at, (self.path,))

    @property
    def next_fit(self) -> Path:
        return self._fit(self.count.next)

    def _fit(self, number: int) -> Path:
        return self.path / f"fit-{number}"

    def choose_fit(self, is_described: Callable[[Path], bool]) -> Path:
        """The next one, unless only a later one answers the description: a script may pass over what it has done."""
        number = self.count.next
        while self._fit(number).is_dir():
            if is_described(self._fit(number)):
                self.count.go_to(number)
                break
            number += 1
        return self.next_fit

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
    return _folders.get(real) or _adopt(real, FitCount(Path(real)))


def _adopt(path: str, count: FitCount) -> Folder:
    _folders[path] = Folder(path, count)
    return _folders[path]
