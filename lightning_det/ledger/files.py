"""A ledger's growing files. Each keeps its bytes in `data`, so that a failed write can be tried again."""

import os
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from lightning_det.ledger.store import Store, piece_of

_LEVELS = 5  # the rank's folder, the segment, the run, the ledger, and the folder that holds that


class LocalFile:
    """Unbuffered, so that a kill loses nothing and a forked worker has nothing to flush.

    A mounted bucket may take no more bytes once a file is synced. They then go into a new file, the next piece.
    """

    def __init__(self, path: str) -> None:
        self.data = bytearray()
        self._path = path
        self._piece: FileIO | None = None
        self._written = 0
        self._piece_start = 0
        self._synced = 0
        # Another rank may have made the folders a moment ago, so the first file syncs every folder above it.
        levels = 1 if os.path.isdir(os.path.dirname(path)) else _LEVELS
        self._unsynced_folders = list(Path(path).parents)[:levels]

    def write(self) -> None:
        self._in_this_piece_or_next(self._write)

    def sync(self) -> None:
        if self._synced < len(self.data):
            self._in_this_piece_or_next(self._sync)

    def close(self) -> None:
        piece = self._piece
        self._piece = None
        if piece:
            with suppress(OSError):  # what counts is how much has arrived, which the next piece goes by
                piece.close()

    def _in_this_piece_or_next(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError:
            self.close()
            action()

    def _write(self) -> FileIO:
        piece = self._piece or self._open_piece()
        while self._written < len(self.data):
            self._written += piece.write(self.data[self._written :])
        return piece

    def _open_piece(self) -> FileIO:
        folder = Path(self._path).parent
        os.makedirs(folder, exist_ok=True)
        while size := _size_of(piece_of(self._path, self._piece_start)):
            self._piece_start += size
        self._written = self._piece_start
        self._piece = open(piece_of(self._path, self._piece_start), "wb", buffering=0)  # noqa: SIM115
        self._unsynced_folders = self._unsynced_folders or [folder]
        return self._piece

    def _sync(self) -> None:
        os.fsync(self._write().fileno())
        self._synced = len(self.data)
        while self._unsynced_folders:
            with suppress(OSError):  # Windows and some network file systems cannot sync a folder
                descriptor = os.open(self._unsynced_folders.pop(), os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _size_of(path: str) -> int:
    with suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0


class RemoteFile:
    """Object stores cannot append, so the file is uploaded whole at each sync."""

    def __init__(self, store: Store, path: str) -> None:
        self.data = bytearray()
        self._store = store
        self._path = path
        self._uploaded = 0

    def write(self) -> None:
        pass

    def sync(self) -> None:
        if self._uploaded < len(self.data):
            self._store.replace(self._path, bytes(self.data))
            self._uploaded = len(self.data)

    def close(self) -> None:
        pass


File = LocalFile | RemoteFile
