"""Where ledgers lie: `<ledger_dir>/<run>/<segment>/rank<N>/<first batch>-<serial>.ledger`."""

import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lightning_det.ledger import servers

DEFAULT_FOLDER = "lightning_det"
# Its name in a folder that Hugging Face's Trainer may push to the Hub.
PRIVATE_FOLDER = "_lightning_det"
DIVERGED_FILE = "diverged"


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


def without_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)


class Store:
    def __init__(self, location: str | os.PathLike[str], *, is_default: bool = False) -> None:
        self._is_default = is_default
        self._unreachable: Exception | None = None
        try:
            self._fs, root = fsspec.core.url_to_fs(os.fspath(location))
        except Exception as error:  # some file systems connect at once, each with exceptions of its own
            self._fs = None
            root = os.fspath(location)
            self._unreachable = error
        self.root: str = root.rstrip("/")
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self._server = servers.Server(self._fs) if servers.is_server(self._fs) else None
        # A server's paths lack its address.
        self._address = os.fspath(location).rstrip("/").removesuffix(self.root) if self._server else ""

    @property
    def fs(self) -> Any:
        if self._unreachable:
            raise self._unreachable
        return self._server.fs if self._server else self._fs

    def holding(self, segment: Segment, checkpoint: Any) -> "Store":
        """The store that has the segment.

        Some launchers give each job a new root folder. The default ledger then lies in a folder above the checkpoint.
        """
        name = Path(self.root).name
        if (self._is_default or name == PRIVATE_FOLDER) and self.is_local and checkpoint:
            for folder in (Path(self.root).parent, *Path(checkpoint).absolute().parents):
                if os.path.isdir(folder / name / segment.run / segment.name):
                    return Store(folder / name)
        return self

    def path(self, segment: Segment, rank: int, file: str) -> str:
        return f"{self.root}/{segment.run}/{segment.name}/rank{rank}/{file}"

    def url(self, path: str) -> str:
        if self._server:
            return self._address + path
        return path if self.is_local or self._unreachable else self.fs.unstrip_protocol(path)

    def shown(self, path: str) -> str:
        return without_password(self.url(path))

    def read(self, path: str, limit: int) -> bytes:
        if self._server:
            return self._server.read(path, limit)
        with self.fs.open(path, "rb") as file:
            return file.read(min(limit, file.size))

    def replace(self, path: str, data: bytes) -> None:
        (self._server.replace if self._server else self.fs.pipe_file)(path, data)

    def names_in(self, *folder: str) -> list[str]:
        path = "/".join((self.root, *folder))
        self.fs.invalidate_cache(path)
        try:
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in self.fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
