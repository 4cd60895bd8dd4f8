"""The reader takes any bytes, and gives whole records or says that the part is damaged."""

import random
import struct
import zlib

import pytest

from lightning_det.ledger.codec import LARGEST_FRAME, DamagedError, Encoder, _frame, decode
from lightning_det.ledger.record import Record, When, group_of

RECORDS = [
    Record(
        When(batch, 0, batch // 2, 0, batch),
        {kind: group_of(kind, ("a", "é\udcff"), [batch, 2**64 - 1]) for kind in ("rng", "grad")},
        frozenset({("grad", "a")} if batch in (2, 3) else ()),
    )
    for batch in range(6)
]


def frames():
    encoder = Encoder()
    return [encoder.start({"rank": 0}), *map(encoder.record, RECORDS), encoder.end("000000000006-1.ledger")]


WHOLE = b"".join(frames())


def test_round_trip():
    part = decode(WHOLE)
    assert (part.header["rank"], part.records, part.next_name) == (0, RECORDS, "000000000006-1.ledger")


def test_a_cut_at_any_byte_leaves_the_whole_records():
    ends = [len(b"".join(frames()[: count + 2])) for count in range(len(RECORDS))]
    for length in range(len(frames()[0]), len(WHOLE)):
        assert decode(WHOLE[:length]).records == RECORDS[: sum(end <= length for end in ends)]


def test_zeros_from_a_power_cut_are_no_damage():
    assert decode(b"".join(frames()[:3]) + bytes(500)).records == RECORDS[:2]


def test_any_flipped_bit_is_damage():
    for bit in range(8 * len(WHOLE)):
        data = bytearray(WHOLE)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedError):
            decode(bytes(data))


def mutated(data, generator):
    start = generator.randrange(len(data))
    return data[:start] + generator.randbytes(generator.randrange(9)) + data[start + generator.randrange(9) :]


def test_fuzzed_bytes_never_give_a_wrong_record():
    generator, refused = random.Random(1), 0
    for _ in range(5000):
        try:
            records = decode(mutated(WHOLE, generator)).records
        except DamagedError:
            refused += 1
        else:
            assert records == RECORDS[: len(records)]
    assert 4000 < refused < 5000


def test_fuzzed_payloads_with_good_checksums_raise_nothing_else():
    generator, refused = random.Random(2), 0
    start, record = b"".join(frames()[:2]), frames()[2][12:]
    payloads = [record, b"N" + zlib.compress(b'["grad", ["a"]]'), b"N" + zlib.compress(b"[" * 9999), b">../x", b"H{}"]
    for _ in range(5000):
        try:
            decode(start + _frame(mutated(generator.choice(payloads), generator)))
        except DamagedError:
            refused += 1
    assert 2500 < refused < 5000


def test_a_record_over_the_limit_is_refused_unread():
    length = struct.pack("<I", LARGEST_FRAME + 1)
    with pytest.raises(DamagedError, match=f"over the limit of {LARGEST_FRAME}"):
        decode(frames()[0] + length + struct.pack("<II", zlib.crc32(length), 0))


def test_a_newer_format_is_named():
    with pytest.raises(DamagedError, match="format 99, which needs a newer"):
        decode(Encoder().start({"format": 99}))
