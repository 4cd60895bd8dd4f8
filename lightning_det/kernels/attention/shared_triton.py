"""What attention's kernels have in common: who owns which tile, which tiles it visits, and masks and dropout.

Importing this module imports Triton. A kernel visits most of its tiles in a *plain* loop, and the rest in a *checked*
one, which minds the causal diagonal, the mask and the end of the sequence. Scores are in units of log2.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

import math

import triton
import triton.language as tl

from lightning_det.kernels.attention import tiles

LOG2_E = tl.constexpr(math.log2(math.e))
MASK_BLOCK = tl.constexpr(tiles.MASK_BLOCK)
BOOLEAN_RECORD = tl.constexpr(tiles.BOOLEAN_RECORD)
# What a square of a mask holds, as bits.
SHOWS, CHANGES = tl.constexpr(1), tl.constexpr(2)
# Heads are taken in rounds of about this many programs: few enough to share the cache, and enough to share the work.
_PROGRAMS_A_ROUND = tl.constexpr(512)
_BLOCKS_AT_ONCE = tl.constexpr(128)
_LOWEST = tl.constexpr(-3e38)

padded = triton.constexpr_function(tiles.padded)


@triton.jit
def dot(left, right, total=None):
    """As in PyTorch's fused kernel, a float32 product is made of three in TF32, which keep its precision."""
    return tl.dot(left, right, total, "tf32x3" if left.dtype.is_fp32() else None)


@triton.jit
def place(length, heads, OWNED: tl.constexpr, BACKWARDS: tl.constexpr):
    """This program's batch, head and first row. In each round, those with the most causal work come first."""
    blocks = tl.cdiv(length, OWNED)
    together = tl.cdiv(_PROGRAMS_A_ROUND, blocks)
    earlier = tl.program_id(0) // (together * blocks) * together
    number = tl.program_id(0) - earlier * blocks
    together = tl.minimum(together, tl.num_programs(0) // blocks - earlier)
    block, head = number // together, earlier + number % together
    if BACKWARDS:
        block = blocks - 1 - block
    return head // heads, head % heads, block * OWNED


@triton.jit
def _row_starts(tensor, strides, batch, head, rows):
    starts = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + rows.to(tl.int64) * strides[2]
    return tensor + starts[:, None] * 8


@triton.jit
def _tile_of(tensor, strides, batch, head, rows, length, WIDTH: tl.constexpr):
    """The pointers to some rows of a head, and which of them are inside it."""
    columns = tl.arange(0, padded(WIDTH))[None, :]
    return _row_starts(tensor, strides, batch, head, rows) + columns, (rows[:, None] < length) & (columns < WIDTH)


@triton.jit
def load_rows(tensor, strides, batch, head, rows, length, WIDTH: tl.constexpr):
    pointers, inside = _tile_of(tensor, strides, batch, head, rows, length, WIDTH)
    return tl.load(pointers, inside, 0)


@triton.jit
def store_rows(values, tensor, strides, batch, head, rows, length, WIDTH: tl.constexpr):
    pointers, inside = _tile_of(tensor, strides, batch, head, rows, length, WIDTH)
    tl.store(pointers, values.to(tensor.dtype.element_ty), inside)


@triton.jit
def load_step(source, strides, batch, head, at, length, STEP: tl.constexpr, WIDTH: tl.constexpr):
    """The rows from ``at`` on. A source is a descriptor for Hopper's copy engine, or a pointer."""
    if isinstance(source, tl.tensor_descriptor):
        return source.load([batch, head, at, 0]).reshape(STEP, padded(WIDTH))
    else:
        return load_rows(source, strides, batch, head, at + tl.arange(0, STEP), length, WIDTH)


@triton.jit
def _terms_at(row, key, queries, keys, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The rows of a tile of a mask, and which places are inside it. Its rows are whole vectors of 8 elements."""
    rows = row + tl.arange(0, ROWS)
    columns = tl.multiple_of(key, COLUMNS) + tl.arange(0, COLUMNS)
    return rows, (rows[:, None] < queries) & (columns[None, :] < tl.cdiv(keys, 8) * 8)


@triton.jit
def _load_terms(terms, strides, masking, row, key, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    mask_batch, mask_head, _, summary_column, queries, keys = masking
    # A mask that is the same for all keys is only one tile wide.
    column = tl.where(summary_column > 0, key, key % MASK_BLOCK)
    if isinstance(terms, tl.tensor_descriptor):
        return terms.load([mask_batch, mask_head, row, column]).reshape(ROWS, COLUMNS)
    else:
        rows, inside = _terms_at(row, key, queries, keys, ROWS, COLUMNS)
        columns = tl.multiple_of(column, 16) + tl.arange(0, COLUMNS)[None, :]
        return tl.load(_row_starts(terms, strides, mask_batch, mask_head, rows) + columns, inside, 0)


@triton.jit
def store_terms(values, of_terms, batch, head, row, key, heads, queries, keys):
    """A tile of the mask's gradient, which is contiguous."""
    if isinstance(of_terms, tl.tensor_descriptor):
        of_terms.store([batch, head, row, key], values.reshape(1, 1, values.shape[0], values.shape[1]))
    else:
        rows, inside = _terms_at(row, key, queries, keys, values.shape[0], values.shape[1])
        starts = ((batch * heads + head).to(tl.int64) * queries + rows) * tl.cdiv(keys, 8) * 8
        tl.store(of_terms + starts[:, None] + key + tl.arange(0, values.shape[1])[None, :], values, inside)


@triton.jit
def route(
    summary, masking, first,
    CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Where a program's steps start, where the plain ones start and end, and where all end."""
    _, _, _, _, queries, keys = masking
    length = queries if OWNS_KEYS else keys
    start, plain_start, plain_end, end = 0, 0, length, length
    if summary is not None:
        start, plain_start, plain_end, end = _summed_up(summary, masking, first, OWNS_KEYS, OWNED)
        plain_end, end = tl.minimum(plain_end, length), tl.minimum(end, length)
    elif CAUSAL and OWNS_KEYS:
        start, plain_start = first, first + OWNED
    elif CAUSAL:
        plain_end, end = tl.minimum(first, length), tl.minimum(first + OWNED, length)
    start, plain_start, plain_end = start // STEP * STEP, tl.cdiv(plain_start, STEP) * STEP, plain_end // STEP * STEP
    some = plain_start < plain_end
    return start, tl.where(some, plain_start, start), tl.where(some, plain_end, start), end


@triton.jit
def _summed_up(summary, masking, first, OWNS_KEYS: tl.constexpr, OWNED: tl.constexpr):
    _, _, _, _, queries, keys = masking
    rows, columns = tl.cdiv(queries, MASK_BLOCK), tl.cdiv(keys, MASK_BLOCK)
    own_blocks, blocks = columns if OWNS_KEYS else rows, rows if OWNS_KEYS else columns
    start, plain_start, plain_end, end, plain_blocks = blocks, blocks, 0, 0, 0
    for some in range(0, blocks, _BLOCKS_AT_ONCE):
        block = some + tl.arange(0, _BLOCKS_AT_ONCE)
        held = tl.zeros_like(block)
        for part in tl.static_range((OWNED + MASK_BLOCK - 1) // MASK_BLOCK):
            own = first // MASK_BLOCK + part
            record = _record(summary, masking, block, own) if OWNS_KEYS else _record(summary, masking, own, block)
            held |= tl.load(record, (block < blocks) & (own < own_blocks), 0)
        shown, plain = (held & SHOWS) != 0, held == SHOWS
        start = tl.minimum(start, tl.min(tl.where(shown, block, blocks)))
        end = tl.maximum(end, tl.max(tl.where(shown, block + 1, 0)))
        plain_start = tl.minimum(plain_start, tl.min(tl.where(plain, block, blocks)))
        plain_end = tl.maximum(plain_end, tl.max(tl.where(plain, block + 1, 0)))
        plain_blocks += tl.sum(plain.to(tl.int32))
    # Plain blocks count only as one unbroken run.
    plain_end = tl.where(plain_blocks == plain_end - plain_start, plain_end, 0)
    return start * MASK_BLOCK, plain_start * MASK_BLOCK, plain_end * MASK_BLOCK, end * MASK_BLOCK


@triton.jit
def steps(way, CHECKED: tl.constexpr, STEP: tl.constexpr):
    start, plain_start, plain_end, end = way
    return tl.cdiv(end - start - (plain_end - plain_start), STEP) if CHECKED else (plain_end - plain_start) // STEP


@triton.jit
def position(way, step, CHECKED: tl.constexpr, STEP: tl.constexpr):
    start, plain_start, plain_end, _ = way
    if CHECKED:
        at = start + step * STEP
        at = tl.where(at < plain_start, at, at + plain_end - plain_start)
    else:
        at = plain_start + step * STEP
    return tl.multiple_of(at, STEP)


@triton.jit
def checked(scores, masking, first, at, terms, strides, summary, CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr):
    """The scores with the mask applied. Their rows are owned and start at ``first``, and their columns at ``at``."""
    _, _, _, _, queries, keys = masking
    own, offset = first + tl.arange(0, scores.shape[0]), tl.arange(0, scores.shape[1])[None, :]
    shown = at + offset < (queries if OWNS_KEYS else keys)
    if CAUSAL:
        shown &= own[:, None] <= at + offset if OWNS_KEYS else own[:, None] >= at + offset
    if terms is not None:
        if OWNS_KEYS:
            added = _load_terms(terms, strides, masking, at, first, scores.shape[1], scores.shape[0]).T
        else:
            added = _load_terms(terms, strides, masking, first, at, scores.shape[0], scores.shape[1])
        added = added.to(tl.float32)
        shown &= added != -float("inf")
        # The lowest finite number must stay finite: a row that has nothing else attends to all keys alike.
        scores += tl.maximum(added * LOG2_E, _LOWEST, tl.PropagateNan.ALL)
    elif summary is not None:
        words = tl.zeros(scores.shape, tl.int32)
        for part in tl.static_range(scores.shape[1] // 32):
            word = _bits(summary, masking, own, at + 32 * part, OWNS_KEYS)
            words = tl.where(offset // 32 == part, word[:, None], words)
        shown = (words & (1 << offset % 32)) != 0
    return tl.where(shown, scores, -float("inf"))


@triton.jit
def _bits(summary, masking, own, at, OWNS_KEYS: tl.constexpr):
    """For each owned row, the mask's 32 bits from ``at`` on. Those beyond the sequence are 0."""
    _, _, _, _, queries, keys = masking
    row, key = at if OWNS_KEYS else own, own if OWNS_KEYS else at
    record = _record(summary, masking, row // MASK_BLOCK, key // MASK_BLOCK)
    word = bits_at(own % MASK_BLOCK, at % MASK_BLOCK // 32, OWNS_KEYS)
    # Along a broadcast axis one record serves all squares, and does not know where the sequence ends.
    left = (queries if OWNS_KEYS else keys) - at
    inside = tl.where(left < 32, (1 << (left & 31)) - 1, -1)
    return tl.load(record + word, (row < queries) & (key < keys), 0) & inside


@triton.jit
def _record(summary, masking, row, column):
    _, _, summary_row, summary_column, _, _ = masking
    return summary + row.to(tl.int64) * summary_row + column.to(tl.int64) * summary_column


@triton.jit
def bits_at(own, half, OWNS_KEYS: tl.constexpr):
    """Where in a record an owned row's bits for one half of the square are."""
    return 1 + (half + 2 if OWNS_KEYS else half) * MASK_BLOCK + own


@triton.jit
def mask_of(strides, batch, head, queries, keys):
    """How far on a head's records are, and what else there is to know of its mask. A broadcast axis has no stride."""
    summary_batch, summary_head, summary_row, summary_column = strides
    mask_batch = tl.where(summary_batch > 0, batch, 0)
    mask_head = tl.where(summary_head > 0, head, 0)
    masking = mask_batch, mask_head, summary_row, summary_column, queries, keys
    return batch.to(tl.int64) * summary_batch + head.to(tl.int64) * summary_head, masking


@triton.jit
def kept(row_seeds, key_seeds, threshold):
    """Any three of these words are independent already. Mixing them hides that the four of a rectangle cancel."""
    word = (row_seeds ^ key_seeds).to(tl.uint32, bitcast=True) * 0x2C1B3C6D
    word = (word ^ (word >> 15)) * 0x297A2D39
    return word.to(tl.int32, bitcast=True) >= threshold
