"""Finds every file that points into some ledgers. Unlike the search of `replay` it has no limits, and skips nothing."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lightning_det.core.entry import place_of, segment_of
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.checkpoints import load_checkpoint
from lightning_det.diagnose.stored.ledgers import Folder
from lightning_det.ledger.reader import Place

# How a file of `torch.save` begins, and a pickle.
_SIGNATURES = (b"PK\x03\x04", b"\x80")
_SEGMENT_NAME = re.compile(rb"\d{8}T\d{6}\.\d{6}-[0-9a-f]{12}(?:-from-[0-9a-f]{12}-\d+)?")
_LONGEST_NAME = 128
_CHUNK_BYTES = 2**24


@dataclass
class Need:
    """A file that points into a segment. Without `places`, where is unknown, so it needs all of the segment."""

    file: str
    segment: str
    places: list[Place] | None


def needs_in(folders: Sequence[Folder]) -> list[Need]:
    """Raises where a file or a folder cannot be read, since it may hold a checkpoint."""
    seen: set[str] = set()
    try:
        return [need for folder in folders for file in _files_in(folder, seen) for need in _needs_of(file)]
    except OSError as error:
        raise CannotTellError(f"the search for checkpoints failed ({error}), so nothing was deleted.") from error


def _files_in(place: Folder, seen: set[str]) -> Iterator[Folder]:
    """Follows links, each to its end once."""
    identity = os.path.realpath(place.root) if place.is_local else place.location
    if identity in seen:
        return
    seen.add(identity)
    if place.fs.isfile(place.root):
        yield place
    elif place.fs.isdir(place.root):
        for name in place.names_in():
            if not name.endswith(".ledger"):
                yield from _files_in(place.child(name), seen)


def _needs_of(file: Folder) -> list[Need]:
    """A checkpoint is known by its contents, since a script may give it any name."""
    if not file.read(file.root, len(_SIGNATURES[0])).startswith(_SIGNATURES):
        return []
    try:
        entry = load_checkpoint(file, device="meta").entry
    except CannotTellError:  # foreign, half written, of a newer format, or a shard that holds a loop's state
        return [Need(str(file), name, None) for name in sorted(_segments_named_in(file))]
    if not (segment := segment_of(entry)):
        return []
    places = (place_of(entry, rank) for rank in range(entry["world_size"]))
    return [Need(str(file), segment.name, list(filter(None, places)))]


def _segments_named_in(file: Folder) -> set[str]:
    names: set[bytes] = set()
    text = b""
    with file.fs.open(file.root, "rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            text = text[-_LONGEST_NAME:] + chunk
            names.update(_SEGMENT_NAME.findall(text))
    return {name.decode() for name in names}
