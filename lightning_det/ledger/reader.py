"""Reads the records that a checkpoint's resume is compared with."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, takewhile
from typing import Any

from lightning_det.ledger.codec import LARGEST_FRAME, PART_NAME, DamagedError, Part, decode, decode_header
from lightning_det.ledger.environment import changes
from lightning_det.ledger.header import Header
from lightning_det.ledger.record import STEP, Record
from lightning_det.ledger.store import DIVERGED_FILE, Segment, Store, part_name, without_password

BYTES_FOR_HEADER = 2**16
_LARGEST_PART = 4 * LARGEST_FRAME
_LARGEST_MARK = 4096


class UnreadableError(Exception):
    """Names the ledger file, and what is wrong with it."""


@dataclass(frozen=True)
class Place:
    """A checkpoint's place in one rank's ledger: the records from `batch` on follow `records` others in `part`."""

    segment: Segment
    rank: int
    batch: int
    part: str
    records: int = 0


@dataclass
class Reference:
    """The recorded run that a resume is compared with."""

    header: Header  # of the last part that `records` has reached
    records: Iterator[Record]
    first_batch: int


def read_part(store: Store, segment: Segment, rank: int, name: str) -> Part:
    return _read_part(store, segment, rank, name, _LARGEST_PART + 1, decode)


def read_header(store: Store, segment: Segment, rank: int, name: str) -> Header:
    return _read_part(store, segment, rank, name, BYTES_FOR_HEADER, decode_header).header


def _read_part(
    store: Store, segment: Segment, rank: int, name: str, limit: int, decoded: Callable[[bytes], Part]
) -> Part:
    path = store.path(segment, rank, name)
    try:
        data = store.read(path, limit)
        if len(data) > _LARGEST_PART:
            raise DamagedError(f"it is over the limit of {_LARGEST_PART} bytes")
        part = decoded(data)
    except FileNotFoundError:
        raise UnreadableError(f"the ledger file {store.shown(path)} is missing") from None
    except DamagedError as error:
        raise UnreadableError(f"the ledger file {store.shown(path)} is damaged: {error}") from error
    except Exception as error:  # each remote store has exceptions of its own
        raise _cannot_read(store, path, error) from error
    if [part.header.get(key) for key in ("run", "segment", "rank", "part")] != [segment.run, segment.name, rank, name]:
        raise UnreadableError(f"the ledger file {store.shown(path)} is foreign: it belongs to another run or rank")
    return part


def _cannot_read(store: Store, path: str, error: Exception) -> UnreadableError:
    return UnreadableError(without_password(f"the ledger file {store.url(path)} cannot be read: {error}"))


def divergence_mark(store: Store, segment: Segment, rank: int) -> str | None:
    """The text of the rank's `diverged` file. None if the segment did not diverge."""
    path = store.path(segment, rank, DIVERGED_FILE)
    try:
        return store.read(path, _LARGEST_MARK).decode(errors="replace")
    except FileNotFoundError:
        return None
    except Exception as error:
        raise _cannot_read(store, path, error) from error


def read_from(store: Store, place: Place) -> Reference:
    """The first part is read at once, and later ones when their records are reached."""
    first = read_part(store, place.segment, place.rank, place.part)
    if len(first.records) < place.records:
        path = store.shown(store.path(place.segment, place.rank, place.part))
        raise UnreadableError(f"the ledger file {path} is cut short: it ends before the checkpoint was saved")
    records: Iterator[Record] = islice(_records(store, place, first), place.records, None)
    if (void_from := _void_from(divergence_mark(store, place.segment, place.rank) or "", place)) is not None:
        records = takewhile(lambda record: record.when.batch < void_from, records)
    return Reference(first.header, records, place.batch)


def _void_from(mark: str, place: Place) -> int | None:
    """The first batch whose record is no evidence for a checkpoint at `place`, as the run had diverged."""
    batches = []
    for line in mark.splitlines():
        batch, _, last_place = line.partition(" ")
        if batch.isdecimal() and _is_up_to(place, last_place):
            batches.append(int(batch))
    return min(batches, default=None)


def _is_up_to(place: Place, last_place: str) -> bool:
    """A line that names no part holds for all parts, and one that counts no records for all of its part."""
    last_part, _, records = last_place.partition(" ")
    this = PART_NAME.fullmatch(place.part)
    last = PART_NAME.fullmatch(last_part)
    if not (this and last):
        return True
    return (int(this[2]), place.records) <= (int(last[2]), int(records) if records.isdecimal() else math.inf)


def _records(store: Store, place: Place, part: Part) -> Iterator[Record]:
    visited = {place.part}
    header = part.header
    while True:
        yield from part.records
        if part.next_name is None or part.next_name in visited:
            return
        visited.add(part.next_name)
        part = read_part(store, place.segment, place.rank, part.next_name)
        header.update(part.header)


def find_reference(store: Store, place: Place) -> Reference | None:
    """What the checkpoint's writer did next. Another resume is no reference: it may have lost the same state."""
    return _if_it_has_a_step(read_from(store, place))


def find_branch(store: Store, place: Place, branch: str, environment: dict[str, Any]) -> Reference | None:
    """The records of the first run that began this branch at this place, in this environment."""
    try:
        names = store.names_in(place.segment.run)
    except Exception as error:  # each remote store has exceptions of its own
        folder = store.shown(f"{store.root}/{place.segment.run}")
        raise UnreadableError(f"the ledger folder {folder} cannot be listed: {error}") from error
    suffix = place.segment.suffix_of_continuations(place.batch)
    for name in (name for name in names if name.endswith(suffix)):
        start = Place(Segment(place.segment.run, name), place.rank, place.batch, part_name(place.batch, 0))
        with suppress(UnreadableError):  # that run was killed at its start, or its files are on another node
            reference = read_from(store, start)
            header = reference.header
            began_at = (header.get("branched_at"), header.get("branched_after", 0))
            if header.get("branch") != branch or began_at != (place.part, place.records):
                continue
            if not changes(header.get("environment", {}), environment) and (found := _if_it_has_a_step(reference)):
                return found
    return None


def _if_it_has_a_step(reference: Reference) -> Reference | None:
    """Drops the steps before the checkpoint: a save in a step's last hook comes before that step's record."""
    first = []
    for record in reference.records:
        if record.when.moment != STEP:
            first.append(record)
        elif record.when.batch >= reference.first_batch:
            return replace(reference, records=chain(first, [record], reference.records))
    return None
