"""The bytes of a ledger part. docs/formats.md describes them, and any change here is a new format."""

import json
import math
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, cast

from lightning_det.compat.ledgers import migrated_record
from lightning_det.ledger.header import Header, Verdict
from lightning_det.ledger.record import MOMENTS_IN_ORDER, Group, Record, Uncompared, When, tag_width

LEDGER_VERSION = 3
LARGEST_FRAME = 16 * 2**20
PART_NAME = re.compile(r"(\d{12})-(\d+)\.ledger")

_MOST_RANKS = 2**20
_MAGIC = b"lightning_det ledger\n"
# The length has a checksum of its own, so that a damaged one is not taken for a write cut short.
_FRAME = struct.Struct("<III")
_WHEN = struct.Struct("<qBqqq")
_GROUP = struct.Struct("<IQ")
_HEADER = b"H"
_NAMES = b"N"
_UNCOMPARED = b"U"
_RECORD = b"R"
_VERDICT = b"V"
_NEXT = b">"


class DamagedError(Exception):
    """The bytes are not an intact ledger part of a known format."""


@dataclass
class Part:
    header: Header
    records: list[Record] = field(default_factory=list)
    next_name: str | None = None
    verdict: Verdict | None = None  # the latest


def _frame(payload: bytes) -> bytes:
    length = len(payload)
    return _FRAME.pack(length, zlib.crc32(length.to_bytes(4, "little")), zlib.crc32(payload)) + payload


def _compressed_frame(first_byte: bytes, value: Any) -> bytes:
    return _frame(first_byte + zlib.compress(json.dumps(value).encode()))


def _decompressed(payload: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(payload[1:], LARGEST_FRAME))


@lru_cache(maxsize=64)
def _names_frame(kind: str, names: tuple[str, ...]) -> bytes:
    return _compressed_frame(_NAMES, [kind, names])


class Encoder:
    """Encodes one part. Each list of names is written once, and then referred to by its number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, tuple[str, ...]], int] = {}
        self._uncompared: Uncompared = frozenset()

    def start(self, header: Header) -> bytes:
        return _MAGIC + _frame(_HEADER + json.dumps({"format": LEDGER_VERSION, **header}).encode())

    def record(self, record: Record) -> bytes:
        new_names = b""
        if record.uncompared != self._uncompared:
            self._uncompared = record.uncompared
            new_names += _compressed_frame(_UNCOMPARED, sorted(record.uncompared))
        pieces = [_RECORD, _WHEN.pack(*record.when)]
        for kind, (names, digest, tags) in record.groups.items():
            number = self._numbers.get((kind, names))
            if number is None:
                number = self._numbers[kind, names] = len(self._numbers)
                new_names += _names_frame(kind, names)
            pieces += [_GROUP.pack(number, digest), tags]
        return new_names + _frame(b"".join(pieces))

    def verdict(self, verdict: Verdict) -> bytes:
        return _frame(_VERDICT + json.dumps(verdict).encode())

    def end(self, next_name: str) -> bytes:
        return _frame(_NEXT + next_name.encode())


def decode(data: bytes) -> Part:
    """Raises DamagedError, except for a last record that a kill cut short, which is left out."""
    return _decode(data, None)


def decode_header(data: bytes) -> Part:
    """Reads no record, so a damaged one does no harm."""
    return _decode(data, 1)


def _decode(data: bytes, frames: int | None) -> Part:
    if not data.startswith(_MAGIC):
        raise DamagedError("it does not start like a ledger")
    try:
        return _decode_frames(islice(_payloads(data), frames))
    except (ValueError, OverflowError, TypeError, LookupError, RecursionError, struct.error, zlib.error) as error:
        raise DamagedError(f"a record cannot be read ({error})") from error


def _payloads(data: bytes) -> Iterator[bytes]:
    at = len(_MAGIC)
    while at + _FRAME.size <= len(data):
        length, length_check, check = _FRAME.unpack_from(data, at)
        if length_check != zlib.crc32(data[at : at + 4]):
            if not data[at:].strip(b"\0"):  # a power cut can leave zeros at the end
                return
            raise DamagedError(f"the record at byte {at} has a damaged length")
        if length > LARGEST_FRAME:
            raise DamagedError(f"the record at byte {at} claims {length} bytes, over the limit of {LARGEST_FRAME}")
        payload = data[at + _FRAME.size : at + _FRAME.size + length]
        if len(payload) < length:
            return
        if zlib.crc32(payload) != check:
            raise DamagedError(f"the record at byte {at} fails its checksum")
        yield payload
        at += _FRAME.size + length


def _decode_frames(payloads: Iterator[bytes]) -> Part:
    first = next(payloads, b"")
    if first[:1] != _HEADER:
        raise DamagedError("its header is missing")
    part = Part(_checked(json.loads(first[1:])))
    layouts: list[tuple[str, tuple[str, ...]]] = []
    uncompared: Uncompared = frozenset()
    every_n_steps = part.header.get("every_n_steps", 1)
    for payload in payloads:
        if payload[:1] == _NAMES:
            kind, names = _decompressed(payload)
            layouts.append((str(kind), tuple(map(str, names))))
        elif payload[:1] == _UNCOMPARED:
            uncompared = frozenset((str(kind), str(name)) for kind, name in _decompressed(payload))
        elif payload[:1] == _RECORD:
            when, groups = _decode_record(payload, layouts)
            part.records.append(Record(when, groups, uncompared, every_n_steps))
        elif payload[:1] == _VERDICT:
            part.verdict = _decode_verdict(payload)
        elif payload[:1] == _NEXT and PART_NAME.fullmatch(payload[1:].decode()):
            part.next_name = payload[1:].decode()
        else:
            raise DamagedError("it holds a record of an unknown type")
    if (version := part.header["format"]) < LEDGER_VERSION:
        part.records = [migrated_record(record, version) for record in part.records]
    return part


def _checked(header: Any) -> Header:
    """A checksum does not show that the values are ones that a reader can use."""
    if not isinstance(header, dict) or "format" not in header:
        raise DamagedError("its header names no format")
    if header["format"] not in range(1, LEDGER_VERSION + 1):
        raise DamagedError(f"it has format {header['format']!r}, which needs a newer lightning-det")
    environment = header.get("environment", {})
    ignore = header.get("ignore", [])
    is_sound = {
        "environment": isinstance(environment, dict) and _is_count(environment.get("world size", 1), _MOST_RANKS),
        "every_n_steps": _is_count(header.get("every_n_steps", 1), math.inf),
        "ignore": isinstance(ignore, list) and all(isinstance(path, str) for path in ignore),
        "seed": isinstance(header.get("seed"), int | None),
        **{key: isinstance(header.get(key), str | None) for key in ("run", "segment", "branch", "branched_at")},
    }
    if key := next((key for key, holds in is_sound.items() if not holds), None):
        raise DamagedError(f"its header has an invalid {key}")
    return cast(Header, header)


def _is_count(value: Any, most: float) -> bool:
    return type(value) is int and 1 <= value <= most


def _decode_verdict(payload: bytes) -> Verdict:
    stored = json.loads(payload[1:])
    return Verdict(
        status=str(stored["status"]), verified_steps=int(stored["verified_steps"]), is_final=bool(stored["is_final"])
    )


def _decode_record(payload: bytes, layouts: list[tuple[str, tuple[str, ...]]]) -> tuple[When, dict[str, Group]]:
    when = When(*_WHEN.unpack_from(payload, 1))
    groups = {}
    if when.moment not in MOMENTS_IN_ORDER:
        raise DamagedError("it holds a record of an unknown moment")
    at = 1 + _WHEN.size
    while at < len(payload):
        number, digest = _GROUP.unpack_from(payload, at)
        kind, names = layouts[number]
        start = at + _GROUP.size
        at = start + tag_width(kind) * len(names)
        groups[kind] = Group(names, digest, payload[start:at])
    if at != len(payload):
        raise DamagedError("a record is shorter than its names require")
    return when, groups
