"""Reads the records that a checkpoint's resume is compared with."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

from lightning_det.ledger.codec import LARGEST_FRAME, DamagedError, Part, decode
from lightning_det.ledger.environment import changes
from lightning_det.ledger.record import STEP, Record
from lightning_det.ledger.store import DIVERGED_FILE, Segment, Store, part_name

_LARGEST_PART = 4 * LARGEST_FRAME


class UnreadableError(Exception):
    """Names the ledger file, and what is wrong with it."""


@dataclass(frozen=True)
class Place:
    """A checkpoint's place in one rank's ledger: the records from `batch` on begin in `part`."""

    segment: Segment
    rank: int
    batch: int
    part: str


@dataclass
class Reference:
    header: dict[str, Any]
    records: Iterator[Record]


def read_part(store: Store, segment: Segment, rank: int, name: str) -> Part:
    path = store.path(segment, rank, name)
    try:
        data = _read(store, path, _LARGEST_PART + 1)
        if len(data) > _LARGEST_PART:
            raise DamagedError(f"it is over the limit of {_LARGEST_PART} bytes")
        part = decode(data)
    except FileNotFoundError:
        raise UnreadableError(f"the ledger file {store.shown(path)} is missing") from None
    except DamagedError as error:
        raise UnreadableError(f"the ledger file {store.shown(path)} is damaged: {error}") from error
    except Exception as error:  # each remote store has exceptions of its own
        raise UnreadableError(f"the ledger file {store.shown(path)} cannot be read: {error}") from error
    if [part.header.get(key) for key in ("run", "segment", "rank", "part")] != [segment.run, segment.name, rank, name]:
        raise UnreadableError(f"the ledger file {store.shown(path)} is foreign: it belongs to another run or rank")
    return part


def _read(store: Store, path: str, limit: int) -> bytes:
    with store.fs.open(path, "rb") as file:
        return file.read(min(limit, file.size))


def divergence_mark(store: Store, segment: Segment, rank: int) -> str | None:
    """None where the segment did not diverge; else the batch it was stopped at, or "" for a branch."""
    path = store.path(segment, rank, DIVERGED_FILE)
    try:
        return _read(store, path, 32).decode(errors="replace")
    except FileNotFoundError:
        return None
    except Exception as error:
        raise UnreadableError(f"the ledger file {store.shown(path)} cannot be read: {error}") from error


def read_from(store: Store, place: Place) -> Reference:
    """The first part is read at once, and later ones when their records are reached."""
    first = read_part(store, place.segment, place.rank, place.part)
    records = _records(store, place, first)
    if (void_from := divergence_mark(store, place.segment, place.rank) or "").isdecimal():
        records = takewhile(lambda record: record.when.batch < int(void_from), records)
    return Reference(first.header, records)


def _records(store: Store, place: Place, part: Part) -> Iterator[Record]:
    visited = {place.part}
    while True:
        yield from part.records
        if part.next_name is None or part.next_name in visited:
            return
        visited.add(part.next_name)
        part = read_part(store, place.segment, place.rank, part.next_name)


def find_reference(store: Store, place: Place, environment: dict[str, Any]) -> Reference | None:
    """What the checkpoint's writer did next, else its oldest continuation that did not diverge."""
    if reference := _if_it_has_a_step(read_from(store, place)):
        return reference
    suffix = place.segment.suffix_of_continuations(place.batch)
    for name in store.names_in(place.segment.run):
        start = Place(Segment(place.segment.run, name), place.rank, place.batch, part_name(place.batch, 0))
        if not name.endswith(suffix) or divergence_mark(store, start.segment, place.rank) is not None:
            continue
        path = store.path(start.segment, place.rank, start.part)
        if not store.fs.exists(path) or not store.fs.size(path):  # killed at its start, or kept on another node
            continue
        reference = read_from(store, start)
        # A continuation on other hardware had nothing to be compared with, so nobody saw it branch off.
        if not changes(reference.header["environment"], environment) and (usable := _if_it_has_a_step(reference)):
            return usable
    return None


def _if_it_has_a_step(reference: Reference) -> Reference | None:
    first = []
    for record in reference.records:
        first.append(record)
        if record.when.moment == STEP:
            return Reference(reference.header, chain(first, reference.records))
    return None
