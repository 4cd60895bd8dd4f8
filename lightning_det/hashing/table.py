"""The GPU kernel's only input: a table of 64-bit words that describes a list of tensors.

It starts with XXH3's constants, the address of the table's copy in pinned memory, and a flag. Then each tensor has a
mailbox of two words: its address, from the host, and its digest, from the kernel. The kernel writes digests into the
pinned copy, and reads addresses there too unless the flag says that they are uploaded.

Then each tensor has a row. It has the words that `ROW` names, and three more for each dimension beyond the innermost:
a division's magic number and shift, and what the quotient adds to the address.
"""

import functools
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_det.hashing.definition import CHUNK_BYTES, MASK
from lightning_det.hashing.layout import Layout

VECTOR_BYTES = 16
# Each chunk's read of an address in pinned memory costs the GPU about 4 ns. Beyond this many, an upload is cheaper.
_MOST_CHUNKS_WITHOUT_UPLOAD = 1024

_XXH3_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_XXH3_ACCUMULATORS = (
    *(0xC2B2AE3D, 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
# XXH3 reads two of its keys at odd offsets, which a GPU cannot, so they are repeated in whole words.
_CONSTANTS = (
    *struct.unpack("<24Q", _XXH3_SECRET),
    *struct.unpack_from("<8Q", _XXH3_SECRET, 121),
    *struct.unpack_from("<8Q", _XXH3_SECRET, 11),
    *_XXH3_ACCUMULATORS,
)
SCRAMBLE_KEY_AT = 16
LAST_STRIPE_KEY_AT = 24
MERGE_KEY_AT = 32
ACCUMULATORS_AT = 40
HOST_COPY_AT = 48
UPLOADS_ADDRESSES_AT = 49
MAILBOX_AT = 50
# The kernel works in "sum" and "finished chunks", and leaves both at zero for the next launch.
ROW = ("first chunk", "mailbox", "bytes", "header", "sum", "finished chunks", "innermost stride")


class Launch(NamedTuple):
    """One run of the kernel, over the tensors that are read in the same way."""

    unit: int  # Bytes loaded at a time.
    divisions: int
    chunks: int
    tensors: int
    first_row: int


class Table(NamedTuple):
    tensors: int
    words: np.ndarray
    launches: list[Launch]
    uploads_addresses: bool


def build_table(layouts: Sequence[Layout], addresses: Sequence[int]) -> Table:
    """Return the table for tensors that lie at these addresses, or at others with the same alignments."""
    groups = defaultdict(list)
    for number, (layout, address) in enumerate(zip(layouts, addresses, strict=True)):
        unit, divisions, addressing = _addressing(layout.run, layout.steps, address % VECTOR_BYTES)
        groups[unit, divisions].append((MAILBOX_AT + 2 * number, layout, addressing))
    words = [*_CONSTANTS, 0, 0] + [0, 0] * len(layouts)
    launches = []
    for (unit, divisions), group in groups.items():
        first_row = len(words)
        chunks = 0
        for mailbox, layout, addressing in group:
            words += (chunks, mailbox, layout.nbytes, layout.header, 0, 0, *addressing)
            chunks += -(-layout.nbytes // CHUNK_BYTES)
        launches.append(Launch(unit, divisions, chunks, len(group), first_row))
    uploads_addresses = sum(launch.chunks for launch in launches) > _MOST_CHUNKS_WITHOUT_UPLOAD
    words[UPLOADS_ADDRESSES_AT] = uploads_addresses
    return Table(len(layouts), np.array(words, dtype=np.uint64), launches, uploads_addresses)


@functools.lru_cache(maxsize=4096)
def _addressing(run: int, steps: tuple[tuple[int, int], ...], misalignment: int) -> tuple[int, int, tuple[int, ...]]:
    """Return the bytes to load at a time, the number of divisions that locate a load, and the end of the row."""
    if not (misalignment or steps):
        return VECTOR_BYTES, 0, (VECTOR_BYTES,)
    unit = math.gcd(4, misalignment, run, *(stride for _, stride in steps))
    dimensions = list(steps) if run == unit and steps else [(run // unit, unit), *steps]
    words = [dimensions[0][1]]
    for (count, stride), (_, outer_stride) in itertools.pairwise(dimensions):
        # Division by a constant: n // count == (mulhi(n, magic) + n) >> shift for any n below 2**63.
        shift = (count - 1).bit_length()
        magic = (((1 << shift) - count) << 64) // count + 1
        words += (magic, shift, (outer_stride - count * stride) & MASK)
    # Rounded up, with a division that adds nothing, so that few variants of the kernel are compiled.
    spare = (len(dimensions) - 1) % 2
    return unit, len(dimensions) - 1 + spare, (*words, *(0, 0, 0) * spare)
