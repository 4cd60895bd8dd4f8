"""The fused kernels' dropout, for weights that lie in memory. Importing this module imports Triton."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.attention import shared_triton as shared
from lightning_det.kernels.attention.preparing_triton import threshold_and_boost
from lightning_det.kernels.launcher import Launcher

_COLUMNS = 512


def launch(weights: Tensor, query_seeds: Tensor, key_seeds: Tensor, dropout: float) -> None:
    """In place. All three are contiguous, and begin with the same batches and heads."""
    queries, keys = weights.shape[2:]
    numbers = queries, keys, *threshold_and_boost(dropout), _COLUMNS
    _launcher(query_seeds.numel(), 4, (weights, query_seeds, key_seeds), numbers)


@triton.jit(do_not_specialize=["queries", "keys", "threshold"])
def _drop(weights, query_seeds, key_seeds, queries, keys, threshold, boost, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    query_seed = tl.load(query_seeds + row)
    key_seeds += row // queries * keys
    weights += row * keys
    for first in range(0, keys, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        inside = columns < keys
        kept = shared.kept(query_seed, tl.load(key_seeds + columns, inside), threshold)
        boosted = tl.load(weights + columns, inside) * boost
        tl.store(weights + columns, tl.where(kept, boosted, 0), inside)


_launcher = Launcher(_drop)
