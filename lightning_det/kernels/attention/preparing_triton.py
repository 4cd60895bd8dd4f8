"""The host's part in launching attention's kernels. Importing this module imports Triton."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lightning_det.kernels.attention.tiles import Card, Tile, Tiles, card_of, choose_tiles, padded
from lightning_det.kernels.launcher import PreparedLaunch, Tensors

# With fewer scores than these, describing the tensors to the copy engine takes the host longer than it saves the GPU.
_SCORES_FOR_COPY_ENGINE = 1 << 25

# The shape and strides of a tensor that a program steps through, and what the copy engine moves of it at a time.
Source = tuple[Sequence[int], Sequence[int], list[int]]


def jit(*strided: str) -> Any:
    """One compiled kernel serves all lengths and layouts of these tensors."""
    strides = [f"{name}_{axis}" for name in strided for axis in ("batch", "head", "row")]
    strides += [f"summary_{axis}" for axis in ("batch", "head", "row", "column")]
    sizes = ["heads", "queries", "keys", "threshold"]
    return triton.jit(do_not_specialize=[*strides, *sizes, "statistics", "summary", "seeds"])


def source(tensor: Tensor | None, block: list[int]) -> Source | None:
    return None if tensor is None else (tensor.shape, tensor.stride(), block)


def by_rows(tensor: Tensor, tile: Tile) -> Source | None:
    return source(tensor, [1, 1, tile.step, padded(tensor.size(3))])


def broadcast_strides(tensor: Tensor | None, axes: int) -> list[int]:
    """Of the first axes. One of size 1 has the stride 0, so that any position along it may be read."""
    return [0 if tensor is None or tensor.size(axis) == 1 else tensor.stride(axis) for axis in range(axes)]


def threshold_and_boost(dropout: float) -> tuple[int, float]:
    """The least signed word that dropout keeps, and the factor for what it keeps."""
    return min(round(dropout * (1 << 32)), (1 << 32) - 1) - (1 << 31), 1 / (1 - dropout)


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

    def prepare(
        self, kernel: object, tile: Tile, owner: Sequence[int],
        strided: Tensors, sources: list[Source | None], *extra: int,
    ) -> "Launch":  # fmt: skip
        """The kernel has a program for each tile of ``owner``, which counts batches, heads and rows."""
        batch, heads, queries, width = self.query
        _, _, keys, value_width = self.value
        # In units of 8 elements, which tells the compiler that rows are aligned.
        rows = [0 if tensor is None else tensor.stride(axis) // 8 for tensor in strided for axis in range(3)]
        records = self.records or (1, 1, 1, 1)
        apart = [math.prod(records[axis + 1 :]) if records[axis] > 1 else 0 for axis in range(4)]
        dropout = threshold_and_boost(self.dropout)
        constants = self.group, self.causal, self.additive, width, value_width, tile.owned, tile.step, *extra
        others = *rows, *apart, heads, queries, keys, *dropout, float(self.scale), *constants
        programs = owner[0] * owner[1] * -(-owner[2] // tile.owned)
        run = PreparedLaunch(kernel, num_warps=tile.warps, num_stages=tile.stages)
        copied = card_of(self.device) is Card.HOPPER and batch * heads * queries * keys >= _SCORES_FOR_COPY_ENGINE
        return Launch(run, programs, others, sources if copied else None)


class Launch(NamedTuple):
    run: PreparedLaunch
    programs: int
    others: tuple[float, ...]
    # Without the copy engine this is None, and the kernel takes pointers.
    sources: list[Source | None] | None

    def __call__(self, tensors: Tensors, sources: Tensors) -> None:
        """Of each tensor this takes only the address and the dtype."""
        if self.sources is None:
            self.run(self.programs, tensors + sources, *self.others)
        else:
            self.run(self.programs, tensors, *map(_described, sources, self.sources), *self.others)


def _described(tensor: Tensor | None, layout: Source | None) -> TensorDescriptor | None:
    if layout is None:
        return None
    # Without the constructor's checks, which take as long as a launch and which the caller has made.
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base = tensor
    descriptor.shape, descriptor.strides, descriptor.block_shape = layout
    return descriptor
