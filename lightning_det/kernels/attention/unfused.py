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


class Dropout(NamedTuple):
    probability: float
    # A random word for each query and then each key of each head. None without dropout.
    seeds: Tensor | None
    queries: int

    def apply(self, weights: Tensor, block: scratch.Part) -> Tensor:
        """In place, to a block's weights or to their gradient."""
        if self.seeds is not None:
            query_seeds = self.seeds[..., : self.queries][block].contiguous()
            key_seeds = self.seeds[block[:2]].narrow(2, self.queries, weights.size(3)).contiguous()
            launch("attention.dropout_triton", weights.device, weights, query_seeds, key_seeds, self.probability)
        return weights


def forward(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor,
    mask: Tensor | None, dropout: Dropout, causal: bool, scale: float,
) -> None:  # fmt: skip
    for block, seen in _blocks(query, key, value, causal):
        output[block] = dropout.apply(_weights(block, query, key[seen], mask, causal, scale), block) @ value[seen]


def backward(
    grads: Sequence[Tensor], output: Tensor, grad: Tensor,
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: Dropout, causal: bool, scale: float,
) -> None:  # fmt: skip
    """``grads`` are those of the query, the key, the value, and the mask if that is wanted."""
    of_query, of_key, of_value = grads[:3]
    of_key.zero_()
    of_value.zero_()
    for block, seen in _blocks(query, key, value, causal):
        weights = _weights(block, query, key[seen], mask, causal, scale)
        pull = (grad[block] * output[block]).sum(3, keepdim=True)
        of_scores = dropout.apply(grad[block] @ value[seen].mT, block).sub_(pull).mul_(weights)
        of_value[seen].add_(dropout.apply(weights, block).mT @ grad[block])
        del weights
        of_key[seen].add_(of_scores.mT @ query[block], alpha=scale)
        torch.mul(of_scores @ key[seen], scale, out=of_query[block])
        if len(grads) > 3:
            grads[3][block][..., : of_scores.size(3)] = of_scores
        del of_scores  # before the next block's are made


def _blocks(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Iterator[tuple[scratch.Part, scratch.Part]]:
    """The index of each block of queries, and of the keys that it may see.

    A block spans as many heads as the scratch allows, since a product with few results leaves most of the card idle.
    """
    queries = min(query.size(2), _QUERIES)
    # A key has a row in two squares, or in one square and a gradient. A product may also copy its value.
    elements_a_key = queries + max(queries, key.size(3)) + value.size(3)
    for first in range(0, query.size(2), _QUERIES):
        end = first + _QUERIES
        keys = min(end, key.size(2)) if causal else key.size(2)
        for heads in scratch.parts(query.shape, (0, 1), elements_a_key * keys * query.itemsize, query, key, value):
            yield (*heads, slice(first, end)), (*heads, slice(keys))


def _weights(
    block: scratch.Part, query: Tensor, keys: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    scores = (query[block] * scale) @ keys.mT
    if causal:
        diagonal = scores[..., block[2].start :]
        diagonal.masked_fill_(diagonal.new_ones(diagonal.shape[2:], dtype=torch.bool).triu_(1), -torch.inf)
    if mask is None:
        return scores.softmax(3)
    terms = mask.expand(*query.shape[:3], -1)[block]
    if mask.dtype == torch.bool:
        torch.where(terms, scores, scores.new_full((), -torch.inf), out=scores)
    else:
        scores += terms
    # A query that sees no key gives zeros, as in PyTorch.
    return scores.softmax(3).masked_fill_(scores.amax(3, keepdim=True) == -torch.inf, 0)
