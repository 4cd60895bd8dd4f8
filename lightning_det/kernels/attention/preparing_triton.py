"""The host's part in launching attention's kernels. Importing this module imports Triton.

A short sequence takes the GPU less time than it takes Python to work out a launch, so each is worked out once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lightning_det.kernels.attention.tiles import Card, Tile, Tiles, card_of, choose_tiles, padded
from lightning_det.kernels.launcher import PreparedLaunch, Tensors

REMEMBERED_PROBLEMS = 1024
# With fewer scores than these, describing the tensors to the copy engine takes the host longer than it saves the GPU.
_SCORES_FOR_COPY_ENGINE = 1 << 25

Strides = tuple[tuple[int, ...], ...]


def jit(*strided: str) -> Any:
    """One compiled kernel serves all lengths and layouts of these tensors."""
    strides = [f"{name}_{axis}" for name in strided for axis in ("batch", "head", "row")]
    strides += [f"summary_{axis}" for axis in ("batch", "head", "row", "column")]
    sizes = ["heads", "queries", "keys", "threshold"]
    return triton.jit(do_not_specialize=[*strides, *sizes, "statistics", "summary", "seeds"])


def strides_of(*tensors: Tensor | None) -> list[tuple[int, ...]]:
    return [(0, 0, 0) if tensor is None else tensor.stride() for tensor in tensors]


class Problem(NamedTuple):
    """All that decides a launch, the strides of its tensors aside."""

    query: torch.Size
    value: torch.Size
    dtype: torch.dtype
    device: torch.device
    # Of the mask's records, if there is a mask.
    records: torch.Size | None
    dropout: float
    causal: bool
    scale: float

    @property
    def additive(self) -> bool:
        return self.records is not None and self.records[4] == 1

    @property
    def group(self) -> int:
        """How many heads share their keys."""
        return self.query[1] // self.value[1]

    def tiles(self) -> Tiles:
        masked = self.records is not None
        card = card_of(self.device)
        assert card is not None
        return choose_tiles(card, self.dtype, self.query[3], self.value[3], masked, self.additive, self.dropout > 0)

    def row_blocks(self, tile: Tile) -> list[list[int]]:
        """What a step reads of the keys and the values, or of the queries and the output's gradient."""
        return [[1, 1, tile.step, padded(width)] for width in (self.query[3], self.value[3])]

    def prepare(
        self, kernel: object, tile: Tile, owner: Sequence[int], strides: Strides, blocks: list[list[int]], *extra: int
    ) -> "Launch":
        """The kernel has a program for each tile of ``owner``, which counts batches, heads and rows."""
        batch, heads, queries, width = self.query
        _, _, keys, value_width = self.value
        # In units of 8 elements, which tells the compiler that rows are aligned.
        rows = [stride // 8 for tensor in strides for stride in tensor[:3]]
        records = self.records or (1, 1, 1, 1)
        apart = [math.prod(records[axis + 1 :]) if records[axis] > 1 else 0 for axis in range(4)]
        # The least signed word that dropout keeps, and the factor for what it keeps.
        dropout = min(round(self.dropout * (1 << 32)), (1 << 32) - 1) - (1 << 31), 1 / (1 - self.dropout)
        constants = self.group, self.causal, self.additive, width, value_width, tile.owned, tile.step, *extra
        others = *rows, *apart, heads, queries, keys, *dropout, float(self.scale), *constants
        programs = owner[0] * owner[1] * -(-owner[2] // tile.owned)
        run = PreparedLaunch(kernel, num_warps=tile.warps, num_stages=tile.stages)
        copied = card_of(self.device) is Card.HOPPER and batch * heads * queries * keys >= _SCORES_FOR_COPY_ENGINE
        return Launch(run, programs, others, blocks if copied else None)


class Launch(NamedTuple):
    run: PreparedLaunch
    programs: int
    others: tuple[float, ...]
    # What the copy engine moves at a time of each source. Without it, the kernel takes pointers.
    blocks: list[list[int]] | None

    def __call__(self, tensors: Tensors, sources: Tensors) -> None:
        """The sources are the tensors that a program steps through."""
        if self.blocks is None:
            self.run(self.programs, tensors + sources, *self.others)
        else:
            self.run(self.programs, tensors, *map(_described, sources, self.blocks), *self.others)


def _described(tensor: Tensor | None, block: list[int]) -> TensorDescriptor | None:
    if tensor is None:
        return None
    # Without the constructor's checks, which take as long as a launch and which the caller has made.
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base = tensor
    descriptor.shape = tensor.shape
    descriptor.strides = tensor.stride()
    descriptor.block_shape = block
    return descriptor
