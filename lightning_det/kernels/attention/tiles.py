"""How attention is cut into tiles. This fixes the order of its sums, so it follows from the shape and the card."""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch

# A mask is summed up in squares of this side, so that tiles can be skipped, or computed without reading it.
MASK_BLOCK = 64
# A square's record is a word that says what it holds. That of a boolean mask goes on with its bits, once for each query
# and once for each key.
BOOLEAN_RECORD = 1 + 2 * MASK_BLOCK * MASK_BLOCK // 32
# No tile spans more keys.
MOST_KEYS = 128


class Tile(NamedTuple):
    """A program owns some queries and steps through the keys, or the other way round."""

    owned: int
    step: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile
    # Where the registers cannot hold the keys' and the values' gradients at once, each has a launch of its own.
    values: Tile | None = None


class Card(Enum):
    HOPPER = auto()
    # Ampere, Ada and the Blackwell cards for desktops. The smallest have 99 KiB of shared memory for a program.
    COMMON = auto()


_CARDS = {8: Card.COMMON, 9: Card.HOPPER, 12: Card.COMMON}

# By the card and the bytes of an element, and then by the widest head that they serve. All were timed on Hopper, those
# of the common cards with Ampere's instructions. A step has at least 32 rows: the bits of a mask come in words, and the
# copy engine cannot align fewer of the queries' notes.
TILES = {
    (Card.HOPPER, 2): {
        256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3)),
        512: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    },
    (Card.HOPPER, 4): {
        32: Tiles(Tile(64, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
        64: Tiles(Tile(32, 32, 2, 2), Tile(64, 32, 4, 2), Tile(128, 32, 8, 2)),
        128: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)),
    },
    (Card.COMMON, 2): {
        64: Tiles(Tile(128, 32, 4, 3), Tile(128, 32, 4, 3), Tile(64, 32, 4, 3)),
        128: Tiles(Tile(128, 32, 4, 2), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2)),
        256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(64, 32, 4, 2)),
    },
    (Card.COMMON, 4): {
        64: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 2, 2), Tile(32, 32, 4, 2)),
        128: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    },
}
# Fewer keys than these, counted over all heads, give too few programs to fill a card.
_KEYS_THAT_FILL = 1 << 15


@cache
def card_of(device: torch.device) -> Card | None:
    """None for a card that has no tiles."""
    major, _ = torch.cuda.get_device_capability(device)
    return _CARDS.get(major)


def widest_head(card: Card, dtype: torch.dtype) -> int:
    return max(TILES[card, dtype.itemsize])


def padded(width: int) -> int:
    """A tile's width is a power of two, and a matrix product takes at least 16 terms."""
    return max(1 << (width - 1).bit_length(), 16)


def is_too_wide_for_tiles(dtype: torch.dtype, width: int, value_width: int) -> bool:
    """Whether a call goes to ``unfused.py``, on any card."""
    return dtype == torch.float32 and max(width, value_width) > 128


def choose_tiles(
    card: Card, dtype: torch.dtype, key_width: int, value_width: int, masked: bool, additive: bool, dropout: bool
) -> Tiles:
    width = max(key_width, value_width)
    if card is Card.HOPPER and dtype.itemsize == 2:
        if width <= 128:
            return _for_usual_heads(width, masked, additive, dropout)
        # Narrower values, as DeepSeek has, leave room for longer steps, unless a mask or dropout needs it.
        if width <= 256 and value_width <= 128 and not (masked or dropout):
            return Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 2))
    tiles = next(tiles for widest, tiles in TILES[card, dtype.itemsize].items() if width <= widest)
    if not additive:
        return tiles
    # The terms of a mask take the shared memory of a third stage.
    return Tiles(*(tile._replace(stages=min(tile.stages, 2)) for tile in tiles if tile))


def shares_of_group(keys: int, group: int) -> int:
    """Into how many programs to divide the heads that share their keys. ``keys`` are counted over all heads."""
    divisors = [shares for shares in range(1, group + 1) if group % shares == 0]
    return next((shares for shares in divisors if keys * shares >= _KEYS_THAT_FILL), group)


def _for_usual_heads(width: int, masked: bool, additive: bool, dropout: bool) -> Tiles:
    """The quickest on Hopper. Masks and dropout need registers, which shorter steps leave them."""
    shallow, deep, short = Tile(64, 64, 4, 2), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)
    if width > 64:
        return Tiles(shallow if masked else deep, Tile(128, 64, 8, 3), short if masked or dropout else shallow)
    if masked or dropout:
        return Tiles(Tile(128, 64, 4, 3) if dropout else shallow, short, shallow if additive else short)
    return Tiles(deep, deep, shallow)
