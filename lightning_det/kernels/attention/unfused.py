"""Attention from PyTorch's matrix products, a block of queries at a time, for wide heads in float32.

A tile of those overflows the registers, while the products are so long that writing the scores to memory costs little.
The backward pass computes them again, so only one block's are held.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_det.kernels import scratch

# Enough queries for efficient products, and few enough to leave out most of what the causal mask hides.
_QUERIES = 512
# The scores, their weights, and the weights' gradient.
_SQUARES_HELD = 3


def forward(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> None:
    for heads in _parts(query, key, value):
        keys = _as_batch(key[heads])
        values = _as_batch(value[heads])
        for block, seen in _blocks(heads, query, key, causal):
            weights = _weights(block, query, keys[:, seen], mask, causal, scale)
            _write(output[block], weights @ values[:, seen])


def backward(
    grads: Sequence[Tensor], output: Tensor, grad: Tensor,
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float,
) -> None:  # fmt: skip
    """``grads`` are those of the query, the key, the value, and the mask if that is wanted."""
    for heads in _parts(query, key, value):
        keys = _as_batch(key[heads])
        values = _as_batch(value[heads])
        of_keys = keys.new_zeros(keys.shape)
        of_values = values.new_zeros(values.shape)
        for block, seen in _blocks(heads, query, key, causal):
            weights = _weights(block, query, keys[:, seen], mask, causal, scale)
            incoming = _as_batch(grad[block])
            of_values[:, seen].baddbmm_(weights.mT, incoming)
            pull = (incoming * _as_batch(output[block])).sum(2, keepdim=True)
            of_scores = (incoming @ values[:, seen].mT).sub_(pull).mul_(weights)
            of_keys[:, seen].baddbmm_(of_scores.mT, _as_batch(query[block]), alpha=scale)
            _write(grads[0][block], (of_scores @ keys[:, seen]).mul_(scale))
            if len(grads) > 3:
                _write(grads[3][block][..., seen], of_scores)
            del weights, of_scores  # before the next block's are made
        _write(grads[1][heads], of_keys)
        _write(grads[2][heads], of_values)


def _parts(query: Tensor, key: Tensor, value: Tensor) -> list[scratch.Part]:
    """The heads that are taken together. Each has its squares, and its keys and values with their gradients."""
    elements_a_key = _SQUARES_HELD * min(query.size(2), _QUERIES) + 2 * (key.size(3) + value.size(3))
    return scratch.parts(query.shape, (0, 1), elements_a_key * key.size(2) * query.itemsize, query, key, value)


def _blocks(heads: scratch.Part, query: Tensor, key: Tensor, causal: bool) -> Iterator[tuple[scratch.Part, slice]]:
    """The index of each block of queries, and the keys that it may see."""
    for first in range(0, query.size(2), _QUERIES):
        end = first + _QUERIES
        yield (*heads, slice(first, end)), slice(end if causal else key.size(2))


def _weights(
    block: scratch.Part, query: Tensor, keys: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    queries = query[block]
    scores = _as_batch(queries * scale) @ keys.mT
    if causal:
        diagonal = scores[..., block[2].start :]
        diagonal.masked_fill_(diagonal.new_ones(diagonal.shape[1:], dtype=torch.bool).triu_(1), -torch.inf)
    if mask is None:
        return scores.softmax(2)
    terms = mask.expand(*query.shape[:3], -1)[block]
    by_head = scores.unflatten(0, queries.shape[:2])
    if mask.dtype == torch.bool:
        torch.where(terms, by_head, by_head.new_full((), -torch.inf), out=by_head)
    else:
        by_head += terms
    # A query that sees no key gives zeros, as in PyTorch.
    return scores.softmax(2).masked_fill_(scores.amax(2, keepdim=True) == -torch.inf, 0)


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)


def _write(target: Tensor, batch: Tensor) -> None:
    target.copy_(batch.view(target.shape))
