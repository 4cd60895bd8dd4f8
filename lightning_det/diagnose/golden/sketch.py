"""A few random projections of a tensor, from which its distance to a tensor that is no longer at hand is estimated."""

import hashlib
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from lightning_det.hashing import combine, fingerprint

PROJECTIONS = 32
# The values are laid out in rows of a prime length, so that a tensor's own rows do not line up with them.
_ROW = 4093
_ROWS_AT_ONCE = 256


class Sketch(NamedTuple):
    digest: int
    size: int
    norm: float
    ulp: float  # how far the tensor would move if each value changed by one unit in its last place
    sums: list[float]


@cache
def random_weights(seed: str, count: int) -> torch.Tensor:
    """Uniform, with mean 0 and variance 1. They come from a hash, since a library's generator may change."""
    numbers = np.frombuffer(hashlib.shake_128(seed.encode()).digest(2 * count), dtype="<i2")
    return torch.from_numpy((numbers + 0.5) * (math.sqrt(3) / 2**15))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`, or any other tensor whole. It shares the tensor's memory."""
    tensor = torch.func.debug_unwrap(tensor).detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _values(tensor: torch.Tensor) -> torch.Tensor:
    tensor = local_part(tensor)
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return (tensor.cpu() if tensor.is_mps else tensor).reshape(-1)  # MPS has no float64


def sketch_of(tensor: torch.Tensor) -> Sketch:
    """NaN and infinity count in the digest, and as 0 in the sums."""
    values = _values(tensor)
    folded = torch.zeros(_ROW, dtype=torch.float64, device=values.device)
    squares = 0.0
    for number, chunk in enumerate(values.split(_ROW * _ROWS_AT_ONCE)):
        wide = chunk.double().nan_to_num(0.0, 0.0, 0.0)
        squares += float(wide @ wide)
        rows = torch.nn.functional.pad(wide, (0, -len(wide) % _ROW)).view(-1, _ROW)
        folded += random_weights(f"rows {number}", _ROWS_AT_ONCE)[: len(rows)].to(rows.device) @ rows
    sums = folded.cpu() @ random_weights("columns", _ROW * PROJECTIONS).view(_ROW, PROJECTIONS)
    norm = math.sqrt(squares)
    epsilon = torch.finfo(values.dtype).eps if values.is_floating_point() else 0.0
    return Sketch(fingerprint(values), len(values), norm, epsilon * norm, sums.tolist())


def combined(sketches: Sequence[Sketch]) -> Sketch:
    """One sketch for several tensors, which does not depend on their order."""
    if len(sketches) == 1:
        return sketches[0]
    return Sketch(
        combine(sorted(sketch.digest for sketch in sketches)),
        sum(sketch.size for sketch in sketches),
        math.sqrt(math.fsum(sketch.norm**2 for sketch in sketches)),
        math.sqrt(math.fsum(sketch.ulp**2 for sketch in sketches)),
        list(map(math.fsum, zip(*(sketch.sums for sketch in sketches), strict=True))),
    )


def distance(one: Sequence[float], other: Sequence[float]) -> float:
    """Estimates the norm of two tensors' difference from the sums that both have."""
    count = min(len(one), len(other))
    return math.dist(one[:count], other[:count]) / math.sqrt(count)
