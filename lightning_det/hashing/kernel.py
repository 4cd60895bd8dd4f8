"""XXH3-64 of each chunk in Triton, one warp a chunk. Importing this module imports Triton.

An XXH3 block is 16 stripes of 8 words. Neighbouring words feed each other's accumulators, so a block is held as two
16 x 4 tiles, the even and the odd words, which keeps each pair in one thread.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

from collections.abc import Callable
from functools import cache, partial

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.hashing import definition, table
from lightning_det.kernels.launcher import PreparedLaunch

_CHUNK_BYTES = tl.constexpr(definition.CHUNK_BYTES)
_BLOCK_BYTES = tl.constexpr(definition.BLOCK_BYTES)
_POSITION_STEP = tl.constexpr(definition.POSITION_STEP)
_MIX_FIRST = tl.constexpr(definition.MIX_FIRST)
_MIX_SECOND = tl.constexpr(definition.MIX_SECOND)
_VECTOR_BYTES = tl.constexpr(table.VECTOR_BYTES)
_SCRAMBLE_KEY_AT = tl.constexpr(table.SCRAMBLE_KEY_AT)
_LAST_STRIPE_KEY_AT = tl.constexpr(table.LAST_STRIPE_KEY_AT)
_MERGE_KEY_AT = tl.constexpr(table.MERGE_KEY_AT)
_ACCUMULATORS_AT = tl.constexpr(table.ACCUMULATORS_AT)
_HOST_COPY_AT = tl.constexpr(table.HOST_COPY_AT)
_UPLOADS_ADDRESSES_AT = tl.constexpr(table.UPLOADS_ADDRESSES_AT)
_MAILBOX = tl.constexpr(table.ROW.index("mailbox"))
_BYTES = tl.constexpr(table.ROW.index("bytes"))
_HEADER = tl.constexpr(table.ROW.index("header"))
_SUM = tl.constexpr(table.ROW.index("sum"))
_FINISHED_CHUNKS = tl.constexpr(table.ROW.index("finished chunks"))
_INNERMOST_STRIDE = tl.constexpr(table.ROW.index("innermost stride"))
_DIVISIONS_AT = tl.constexpr(len(table.ROW))

_XXH_PRIME32_1 = tl.constexpr(0x9E3779B1)
_XXH_PRIME64_1 = tl.constexpr(0x9E3779B185EBCA87)
_XXH_PRIME_MX1 = tl.constexpr(0x165667919E3779F9)

# Blocks whose vector loads are in flight together. Gathering gains nothing from this.
_VECTOR_UNROLL = 4


def prepare(device: int, words: Tensor, launch: table.Launch) -> Callable[[], None]:
    """Return a function that queues the kernel, which writes into the table's mailboxes. The device must be current."""
    unit, divisions, chunks, tensors, first_row = launch
    unroll = _VECTOR_UNROLL if unit == table.VECTOR_BYTES else 1
    return partial(_variant(device, unit, divisions), chunks, (words,), first_row, tensors, unit, divisions, unroll)


@cache
def _variant(device: int, unit: int, divisions: int) -> PreparedLaunch:
    return PreparedLaunch(_hash_chunks, num_warps=1)


@triton.jit(do_not_specialize=["first_row", "tensors"])
def _hash_chunks(words, first_row, tensors, UNIT: tl.constexpr, DIVISIONS: tl.constexpr, UNROLL: tl.constexpr):
    chunk = tl.program_id(0).to(tl.uint64)
    row_words: tl.constexpr = _DIVISIONS_AT + 3 * DIVISIONS
    row = words + first_row + row_words * _find_tensor(words + first_row, row_words, tensors, chunk)
    host_words = tl.load(words + _HOST_COPY_AT).to(tl.pointer_type(tl.uint64))
    mailbox = tl.load(row + _MAILBOX)
    addresses = tl.where(tl.load(words + _UPLOADS_ADDRESSES_AT) != 0, words, host_words)
    address = tl.load(addresses + mailbox)
    position = chunk - tl.load(row)
    start = position * _CHUNK_BYTES
    nbytes = tl.load(row + _BYTES)
    size = tl.minimum(nbytes - start, _CHUNK_BYTES).to(tl.int32)
    digest = _xxh3(words, row, address, start, size, UNIT, DIVISIONS, UNROLL)

    term = digest + position * _POSITION_STEP
    term = (term ^ (term >> 30)) * _MIX_FIRST
    term = (term ^ (term >> 27)) * _MIX_SECOND
    tl.atomic_add(row + _SUM, term ^ (term >> 31), sem="relaxed")

    # Whichever chunk of a tensor finishes last has all the terms before it, and posts the digest.
    finished_before = tl.atomic_add(row + _FINISHED_CHUNKS, 1, sem="release")
    if finished_before == (nbytes - 1) // _CHUNK_BYTES:
        tl.atomic_xchg(row + _FINISHED_CHUNKS, 0, sem="acquire")
        terms = tl.atomic_xchg(row + _SUM, 0, sem="relaxed")
        tl.store(host_words + mailbox + 1, tl.load(row + _HEADER) + terms)


@triton.jit
def _find_tensor(rows, row_words: tl.constexpr, tensors, chunk):
    low = 0
    high = tensors
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(rows + middle * row_words) <= chunk
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def _xxh3(words, row, address, start, size, UNIT: tl.constexpr, DIVISIONS: tl.constexpr, UNROLL: tl.constexpr):
    """Return XXH3-64 of a tensor's ``size`` logical bytes from ``start``, padded with zeros to whole blocks."""
    lanes = 2 * tl.arange(0, 4)
    stripes = tl.arange(0, 16)[:, None]
    even, odd = _load_pairs(words + _ACCUMULATORS_AT + lanes)
    even_scramble, odd_scramble = _load_pairs(words + _SCRAMBLE_KEY_AT + lanes)
    even_key, odd_key = _load_pairs(words + stripes + lanes[None, :])

    last = (size - 1) // _BLOCK_BYTES * _BLOCK_BYTES
    for first in range(0, last, UNROLL * _BLOCK_BYTES):
        blocks = ()
        for index in tl.static_range(UNROLL):
            blocks += (_load_block(row, address, start, first + index * _BLOCK_BYTES, last, UNIT, DIVISIONS),)
        for index in tl.static_range(UNROLL):
            even_sum, odd_sum = _accumulate(blocks[index][0], blocks[index][1], even_key, odd_key)
            inside = first + index * _BLOCK_BYTES < last
            even = tl.where(inside, _scramble(even + even_sum, even_scramble), even)
            odd = tl.where(inside, _scramble(odd + odd_sum, odd_scramble), odd)

    # The last block is not scrambled, and its last stripe has a key of its own.
    even_key, odd_key = _load_pairs(words + tl.where(stripes == 15, _LAST_STRIPE_KEY_AT, stripes) + lanes[None, :])
    even_words, odd_words = _load_block(row, address, start, last, size, UNIT, DIVISIONS)
    if UNIT == _VECTOR_BYTES:
        even_words, odd_words = _with_last_bytes(even_words, odd_words, address + start + last, size - last)
    even_sum, odd_sum = _accumulate(even_words, odd_words, even_key, odd_key)

    even_merge, odd_merge = _load_pairs(words + _MERGE_KEY_AT + lanes)
    left = (even + even_sum) ^ even_merge
    right = (odd + odd_sum) ^ odd_merge
    digest = (last + _BLOCK_BYTES).to(tl.uint64) * _XXH_PRIME64_1 + tl.sum((left * right) ^ tl.umulhi(left, right))
    digest = (digest ^ (digest >> 37)) * _XXH_PRIME_MX1
    return digest ^ (digest >> 32)


@triton.jit
def _load_pairs(pointers):
    return tl.load(pointers), tl.load(pointers + 1)


@triton.jit
def _accumulate(even, odd, even_key, odd_key):
    return tl.sum(_multiply_halves(even ^ even_key) + odd, 0), tl.sum(_multiply_halves(odd ^ odd_key) + even, 0)


@triton.jit
def _multiply_halves(word):
    return word.to(tl.uint32).to(tl.uint64) * (word >> 32)


@triton.jit
def _scramble(accumulator, key):
    return (accumulator ^ (accumulator >> 47) ^ key) * _XXH_PRIME32_1


@triton.jit
def _load_block(row, address, start, offset, size, UNIT: tl.constexpr, DIVISIONS: tl.constexpr):
    """Return the even and odd words of the block at ``offset`` in the chunk, with zeros from ``size`` on."""
    if UNIT == _VECTOR_BYTES:
        indices = tl.arange(0, 128)
        pointers = tl.multiple_of((address + start).to(tl.pointer_type(tl.uint64)), 16) + offset // 16 * 2 + indices
        block = tl.load(pointers, mask=indices < (size - offset) // 16 * 2, other=0)
        even, odd = tl.split(tl.reshape(block, (16, 4, 2)))
    else:
        pairs = offset + 64 * tl.arange(0, 16)[:, None] + 16 * tl.arange(0, 4)[None, :]
        even = _gather_words(row, address, start, pairs, size, UNIT, DIVISIONS)
        odd = _gather_words(row, address, start, pairs + 8, size, UNIT, DIVISIONS)
    return even, odd


@triton.jit
def _with_last_bytes(even, odd, block, size):
    """Add the bytes that fill no whole vector, so that a scalar or a bias needs no launch of its own."""
    whole = size // _VECTOR_BYTES
    rest = size % _VECTOR_BYTES
    places = tl.arange(0, 8)
    pointers = block.to(tl.pointer_type(tl.uint8)) + whole * _VECTOR_BYTES + places
    shifts = (8 * places).to(tl.uint64)
    even_word = tl.sum(tl.load(pointers, mask=places < rest, other=0).to(tl.uint64) << shifts)
    odd_word = tl.sum(tl.load(pointers + 8, mask=places + 8 < rest, other=0).to(tl.uint64) << shifts)
    is_last = 4 * tl.arange(0, 16)[:, None] + tl.arange(0, 4)[None, :] == whole
    return tl.where(is_last, even_word, even), tl.where(is_last, odd_word, odd)


@triton.jit
def _gather_words(row, address, start, offsets, size, UNIT: tl.constexpr, DIVISIONS: tl.constexpr):
    """Assemble words from pieces that may be unaligned or lie apart, which spares a contiguous copy."""
    piece_type: tl.constexpr = tl.uint32 if UNIT == 4 else tl.uint16 if UNIT == 2 else tl.uint8
    word = tl.zeros(offsets.shape, tl.uint64)
    for byte in tl.static_range(0, 8, UNIT):
        index = (start + (offsets + byte).to(tl.uint64)) // UNIT
        addresses = address + index * tl.load(row + _INNERMOST_STRIDE)
        for division in tl.static_range(DIVISIONS):
            entry = row + _DIVISIONS_AT + 3 * division
            magic = tl.full(offsets.shape, 0, tl.uint64) + tl.load(entry)
            index = (tl.umulhi(index, magic) + index) >> tl.load(entry + 1)
            addresses += index * tl.load(entry + 2)
        piece = tl.load(addresses.to(tl.pointer_type(piece_type)), mask=offsets + byte < size, other=0)
        word |= piece.to(tl.uint64) << (8 * byte)
    return word
