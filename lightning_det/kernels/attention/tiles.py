"""How attention is cut into tiles. This fixes the order of its sums, so it follows from the shape alone."""

from typing import NamedTuple

# A mask is summed up in squares of this side, so that tiles can be skipped, or computed without reading it.
MASK_BLOCK = 64
# A square's record is a word that says what it holds. That of a boolean mask goes on with its bits, once for each query
# and once for each key.
BOOLEAN_RECORD = 1 + 2 * MASK_BLOCK * MASK_BLOCK // 32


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


def choose_tiles(width: int, masked: bool, additive: bool, dropout: bool) -> Tiles:
    """The quickest on Hopper. Masks and dropout need registers, which shorter steps leave them."""
    shallow, deep, short = Tile(64, 64, 4, 2), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)
    if width > 64:
        return Tiles(shallow if masked else deep, Tile(128, 64, 8, 3), short if masked or dropout else shallow)
    if masked or dropout:
        return Tiles(Tile(128, 64, 4, 3) if dropout else shallow, short, shallow if additive else short)
    return Tiles(deep, deep, shallow)
