"""The fingerprint as a stored format. Changing a digest made here needs a new version; see docs/fingerprint.md."""

import struct
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

FINGERPRINT_VERSION = 1

DIGEST_BYTES = 8
CHUNK_BYTES = 1 << 16
# XXH3's own block. Padding to it spares the GPU kernel XXH3's several short-input algorithms.
BLOCK_BYTES = 1 << 10
MASK = (1 << 64) - 1

# SplitMix64's constants.
POSITION_STEP = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB

# From here on, NumPy's fixed cost is less than that of mixing Python integers one by one.
_CHUNKS_WORTH_VECTORISING = 24

Words = TypeVar("Words", int, np.ndarray)


def combine(digests: Sequence[int]) -> int:
    """Return an order-dependent digest of unsigned 64-bit digests."""
    return xxh3_64_intdigest(pack(digests))


def pack(digests: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(digests)}Q", *digests)


def unpack(packed: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(packed) // DIGEST_BYTES}Q", packed))


def digest_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode("utf-8", "surrogatepass"))


def digest_header(kind: str, shape: Sequence[int]) -> int:
    """Return the digest of a text such as ``float32[2,3]``."""
    return digest_text(f"{kind}[{','.join(map(str, shape))}]")


def digest_bytes(header: int, data: memoryview) -> int:
    """Return the digest of flat bytes. It is a sum over chunks, so that a GPU may finish them in any order."""
    size = len(data)
    if size <= CHUNK_BYTES:
        return (header + _term(_digest_padded(data), 0)) & MASK if size else header
    last = (size - 1) // CHUNK_BYTES * CHUNK_BYTES
    chunks = [xxh3_64_intdigest(data[start : start + CHUNK_BYTES]) for start in range(0, last, CHUNK_BYTES)]
    chunks.append(_digest_padded(data[last:]))
    if len(chunks) < _CHUNKS_WORTH_VECTORISING:
        return (header + sum(_term(chunk, position) for position, chunk in enumerate(chunks))) & MASK
    terms = _term(np.array(chunks, dtype=np.uint64), np.arange(len(chunks), dtype=np.uint64))
    return (header + int(terms.sum())) & MASK


def _digest_padded(chunk: memoryview) -> int:
    padding = -len(chunk) % BLOCK_BYTES
    return xxh3_64_intdigest(chunk.tobytes() + bytes(padding) if padding else chunk)


def _term(chunk: Words, position: Words) -> Words:
    word = (chunk + position * POSITION_STEP) & MASK
    word = (word ^ word >> 30) * MIX_FIRST & MASK
    word = (word ^ word >> 27) * MIX_SECOND & MASK
    return word ^ word >> 31
