"""Counts a process's operations on the files below one folder, and makes one of them fail."""

import builtins
import errno
import io
import os
import signal
import sys

KINDS = ("kill", "short write", "full disk")
_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
_NEED_SPACE = ("open", "os.mkdir", "write", "fsync")


class Faults:
    """A kill comes before the operation, and a short write is a kill after half its bytes. A disk stays full."""

    def __init__(self, root, kind=None, number=None):
        self.operations = []
        self.has_struck = False
        self._root = f"{root}/"
        self._kind = kind
        self._number = number

    def install(self):
        """For good, so call it in a process of its own."""
        sys.addaudithook(self._audit)
        builtins.open = io.open = self._wrap_open(io.open)
        os.fsync = lambda descriptor: self.operate("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))

    def _audit(self, event, arguments):
        if event in _EVENTS and isinstance(arguments[0], str | os.PathLike):
            only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not (only_reads or (event == "os.mkdir" and os.path.isdir(arguments[0]))):
                self.operate(event, os.fspath(arguments[0]))

    def _wrap_open(self, stock):
        def opening(path, mode="r", *arguments, **options):
            file = stock(path, mode, *arguments, **options)
            return _File(file, self) if str(path).startswith(self._root) and "r" not in mode else file

        return opening

    def operate(self, name, path, write_half=lambda: None):
        if not path.startswith(self._root):
            return
        self.operations.append(name)
        if len(self.operations) - 1 == self._number:
            self.has_struck = True
            if self._kind != "kill":
                write_half()
            if self._kind != "full disk":
                os.kill(os.getpid(), signal.SIGKILL)
        elif not (self.has_struck and name in _NEED_SPACE):
            return
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


class _File:
    def __init__(self, file, faults):
        self._file = file
        self._faults = faults

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def write(self, data):
        def write_half():
            self._file.write(data[: len(data) // 2])
            self._file.flush()

        self._faults.operate("write", str(self._file.name), write_half)
        return self._file.write(data)
