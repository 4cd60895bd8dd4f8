"""Where ledgers lie: `<ledger_dir>/<run>/<segment>/rank<N>/<first batch>-<serial>.ledger`."""

import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_det.ledger import servers

DEFAULT_FOLDER = "lightning_det"
# Its name in a folder that Hugging Face's Trainer may push to the Hub.
PRIVATE_FOLDER = "_lightning_det"
DIVERGED_FILE = "diverged"
PRUNED_FILE = "pruned"
# A ledger's files grow, so a cached copy would be stale. The store behind fsspec's caches is used directly.
_CACHES = re.compile(r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::")


class Bookmark(NamedTuple):
    """A place between two records of one rank: the part, and the number of its records that come before."""

    part: str
    records: int


@dataclass(frozen=True)
class Segment:
    """What one call of `fit` recorded. A run's segments form a tree, each named after the place it began at."""

    run: str
    name: str

    @classmethod
    def first(cls) -> "Segment":
        name = _new_name()
        return cls(name, name)

    def continued_from(self, batch: int) -> "Segment":
        return Segment(self.run, _new_name() + self.suffix_of_continuations(batch))

    def suffix_of_continuations(self, batch: int) -> str:
        return f"-from-{self.name.split('-')[1]}-{batch}"


def _new_name() -> str:
    """Names sort by age. The token draws from none of the run's generators, so equally seeded jobs get other names."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(seconds))}.{nanoseconds // 1000:06d}-{secrets.token_hex(6)}"


def part_name(first_batch: int, serial: int) -> str:
    return f"{first_batch:012d}-{serial}.ledger"


def piece_of(path: str, offset: int) -> str:
    """The file in which another goes on from that byte, if it took no more."""
    return f"{path}.{offset}" if offset else path


def without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)


class Store:
    """`location` is a path or an fsspec URL. With `fs`, which no URL may describe, that is not opened."""

    def __init__(self, location: str | os.PathLike[str], *, fs: Any = None) -> None:
        self._location = _CACHES.sub("", os.fspath(location))
        self._fs = fs
        self._server: servers.Server | None = None
        try:
            root = self._location.partition("://")[2] if fs else self._connect()
        except Exception:  # some file systems connect at once, each with exceptions of its own. `fs` tries again.
            root = fsspec.core.strip_protocol(self._location)
        self.root: str = root.rstrip("/")
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self._given_root = self.root

    def _connect(self) -> str:
        self._fs, root = fsspec.core.url_to_fs(self._location)
        self._server = servers.Server(self._fs) if servers.is_server(self._fs) else None
        return root

    @property
    def fs(self) -> Any:
        if self._fs is None:
            self._connect()
        return self._server.fs if self._server else self._fs

    def holding(self, segment: Segment, checkpoint: Any) -> "Store":
        """The store that has the segment.

        A job may have a new root folder, or one for `autoresume`. The earlier ledger then lies above the checkpoint.
        """
        name = Path(self.root).name
        if name in (DEFAULT_FOLDER, PRIVATE_FOLDER) and self.is_local and checkpoint:
            for folder in (Path(self.root).parent, *Path(checkpoint).absolute().parents):
                if os.path.isdir(folder / name / segment.run / segment.name):
                    return Store(folder / name)
        return self

    def path(self, segment: Segment, rank: int, file: str) -> str:
        return f"{self.root}/{segment.run}/{segment.name}/rank{rank}/{file}"

    def url(self, path: str) -> str:
        """A file system's paths lack its host or account, which the location has before the end that both share."""
        if self.is_local:
            return path
        location, *outer_links = self._location.split("::")
        location = location.rstrip("/")
        shared_end = os.path.commonprefix([location[::-1], self._given_root[::-1]])[::-1]  # noqa: RUF071
        own_start = self._given_root.removesuffix(shared_end)
        return "::".join([location.removesuffix(shared_end) + path.removeprefix(own_start), *outer_links])

    def shown(self, path: str) -> str:
        return without_password(self.url(path))

    def read(self, path: str, limit: int) -> bytes:
        """The file with its further pieces."""
        data = self._read_piece(path, limit)
        with suppress(FileNotFoundError):
            while 0 < len(data) < limit and (more := self._read_piece(piece_of(path, len(data)), limit - len(data))):
                data += more
        return data

    def _read_piece(self, path: str, limit: int) -> bytes:
        fs = self.fs
        if self._server:
            return self._server.read(path, limit)
        fs.invalidate_cache(path)  # the file may have grown since its folder was listed
        with fs.open(path, "rb") as file:
            return file.read(limit)

    def replace(self, path: str, data: bytes) -> None:
        fs = self.fs
        (self._server.replace if self._server else fs.pipe_file)(path, data)

    def names_in(self, *folder: str) -> list[str]:
        path = "/".join((self.root, *folder))
        self.fs.invalidate_cache(path)
        try:
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in self.fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
