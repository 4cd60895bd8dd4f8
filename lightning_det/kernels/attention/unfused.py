"""Attention from PyTorch's matrix products, a block of queries at a time, for wide heads in float32.

A tile of those overflows the registers, while the products are so long that writing the scores to memory costs little.
The backward pass computes them again, so only one block's are held.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels import scratch
from lightning_det.kernels.launching import launch

# Enough queries for efficient products, and few enough to leave out most of what the causal mask hides.
_QUERIES = 512


class Weighing(NamedTuple):
    """All that turns the products of queries and keys into weights."""

    mask: Tensor | None
    # A random word for each query and then each key of each head. None without dropout.
    seeds: Tensor | None
    dropout: float
    causal: bool
    scale: float


class Block(NamedTuple):
    """Some queries of some heads, and the keys that they may see."""

    batches: range
    heads: range
    rows: slice
    seen: slice


def forward(output: Tensor, query: Tensor, key: Tensor, value: Tensor, weighing: Weighing) -> None:
    for part in _parts(query, key, value):
        blocks = _blocks(part, query, key, weighing.causal)
        _mix(output[part], blocks, weighing, *_heads_of(part, query, key, value))


def backward(
    grads: Sequence[Tensor], grad: Tensor, query: Tensor, key: Tensor, value: Tensor, weighing: Weighing
) -> None:
    """``grads`` are those of the query, the key, the value, and the mask if that is wanted."""
    for part in _parts(query, key, value):
        blocks = _blocks(part, query, key, weighing.causal)
        _differentiate([each[part] for each in grads], blocks, weighing, *_heads_of(part, grad, query, key, value))


def _mix(
    output: Tensor, blocks: Iterator[Block], weighing: Weighing, query: Tensor, key: Tensor, value: Tensor
) -> None:
    mixed = _room_for(output)
    for block in blocks:
        weights = torch.bmm(query[:, block.rows], key[:, block.seen].mT)
        launch("attention.weights_triton", query.device, weights, None, block, query.size(1), weighing)
        torch.bmm(weights, value[:, block.seen], out=mixed[:, block.rows])
        del weights  # before the next block's are made
    _put(mixed, output)


def _differentiate(
    grads: list[Tensor], blocks: Iterator[Block], weighing: Weighing,
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor,
) -> None:  # fmt: skip
    of_query = _room_for(grads[0])
    of_key = _room_for(grads[1]).zero_()
    of_value = _room_for(grads[2]).zero_()
    for block in blocks:
        own_queries = query[:, block.rows]
        own_grad = grad[:, block.rows]
        seen_keys = key[:, block.seen]
        weights = torch.bmm(own_queries, seen_keys.mT)
        of_scores = torch.bmm(own_grad, value[:, block.seen].mT)
        launch("attention.weights_triton", query.device, weights, of_scores, block, query.size(1), weighing)
        of_value[:, block.seen].baddbmm_(weights.mT, own_grad)
        of_key[:, block.seen].baddbmm_(of_scores.mT, own_queries, alpha=weighing.scale)
        of_query[:, block.rows].baddbmm_(of_scores, seen_keys, beta=0, alpha=weighing.scale)
        if len(grads) > 3:
            _put(of_scores, grads[3][:, :, block.rows, block.seen])
        del weights, of_scores  # before the next block's are made
    _put(of_query, grads[0])
    _put(of_key, grads[1])
    _put(of_value, grads[2])


def _parts(query: Tensor, key: Tensor, value: Tensor) -> list[scratch.Part]:
    """As many heads as the scratch allows, since a product with few results leaves most of the card idle."""
    _, heads, queries, width = query.shape
    _, _, keys, value_width = value.shape
    # A head takes two squares. In a part of several batches, its inputs and gradients may be copied too.
    squares = 2 * min(queries, _QUERIES) * keys * query.itemsize
    copies = 2 * (queries + keys) * (width + value_width) * query.itemsize
    by_batches = scratch.parts(query.shape, [0], heads * (squares + copies), query, key, value)
    by_heads = scratch.parts(query.shape, [1], squares, query, key, value)
    return [(some_batches, some_heads) for (some_batches,) in by_batches for _, some_heads in by_heads]


def _blocks(part: scratch.Part, query: Tensor, key: Tensor, causal: bool) -> Iterator[Block]:
    batches = range(query.size(0))[part[0]]
    heads = range(query.size(1))[part[1]]
    for first in range(0, query.size(2), _QUERIES):
        end = first + _QUERIES
        seen = min(end, key.size(2)) if causal else key.size(2)
        yield Block(batches, heads, slice(first, end), slice(seen))


def _heads_of(part: scratch.Part, *tensors: Tensor) -> Iterator[Tensor]:
    """With batches and heads along one axis, as the products take them. That may need a copy."""
    return (tensor[part].flatten(0, 1) for tensor in tensors)


def _room_for(target: Tensor) -> Tensor:
    """With batches and heads along one axis. If it can be, this is a view of ``target``."""
    return (target if scratch.merges(target, (0, 1)) else target.new_empty(target.shape)).flatten(0, 1)


def _put(flattened: Tensor, target: Tensor) -> None:
    if flattened.data_ptr() != target.data_ptr():
        target.copy_(flattened.view(target.shape))
