"""How far apart the weights and buffers of two checkpoints are."""

import math
from collections import defaultdict
from typing import Any

import torch

from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.weights import stored_weights
from lightning_det.hashing import fingerprint


def sizes_of_differences(a: Checkpoint, b: Checkpoint) -> list[dict[str, Any]]:
    """The tensors that both hold and whose bits differ, largest first. Other shapes or a NaN count as infinite."""
    one = _shards_by_name(a)
    other = _shards_by_name(b)
    differing = [name for name in one if name in other and fingerprint(one[name]) != fingerprint(other[name])]
    sizes = [{"name": name, **_size(one[name], other[name])} for name in differing]
    return sorted(sizes, key=lambda size: -size["relative"])


def _shards_by_name(checkpoint: Checkpoint) -> dict[str, list[torch.Tensor]]:
    found = defaultdict(list)
    for name, shard in stored_weights(checkpoint):
        found[name].append(shard)
    return found


def _size(one: list[torch.Tensor], other: list[torch.Tensor]) -> dict[str, float]:
    """`relative` is the norm of the difference over the larger of the two norms."""
    if [shard.shape for shard in one] != [shard.shape for shard in other]:
        return {"relative": math.inf, "largest": math.inf}
    old = _wide(one)
    new = _wide(other)
    # An infinity that both have, as in a mask, is no difference.
    apart = torch.where(old == new, 0.0, (old - new).abs()).nan_to_num(math.inf, math.inf)
    norm = max(float(values.nan_to_num(0.0, 0.0, 0.0).norm()) for values in (old, new))
    return {"relative": float(apart.norm()) / (norm or 1.0), "largest": float(apart.max()) if len(apart) else 0.0}


def _wide(shards: list[torch.Tensor]) -> torch.Tensor:
    dense = (shard.dequantize() if shard.is_quantized else shard.detach().to_dense() for shard in shards)
    values = torch.cat([shard.reshape(-1) for shard in dense])
    return values.to(torch.complex128 if values.is_complex() else torch.float64)
