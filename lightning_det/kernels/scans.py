"""``cumprod`` and ``logcumsumexp`` of one long vector.

For a single vector PyTorch uses a one-pass scan whose grouping depends on timing, and does not say so. Its scan of
several rows is deterministic, so the vector is folded into rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_det.kernels.registry import replaces
from lightning_det.kernels.segments import accumulator

ROW = 512


@replaces("cumprod", "cumprod.out")
def cumprod(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor | None:
    if not _varies(self, dim, dtype or self.dtype):
        return None
    return _scan(self.to(dtype or self.dtype), torch.cumprod, torch.mul)


@replaces("cumprod_")
def cumprod_(self: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor | None:
    result = cumprod(self, dim) if dtype in (None, self.dtype) else None
    return None if result is None else self.copy_(result)


@replaces("_logcumsumexp", "_logcumsumexp.out")
def logcumsumexp(self: Tensor, dim: int) -> Tensor | None:
    return _scan(self, torch.logcumsumexp, torch.logaddexp) if _varies(self, dim, self.dtype) else None


def _varies(self: Tensor, dim: int, dtype: torch.dtype) -> bool:
    inexact = dtype.is_floating_point or dtype.is_complex
    return inexact and self.numel() > ROW and self.size(dim) == self.numel()


def _scan(vector: Tensor, scan: Callable[[Tensor, int], Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    flat = vector.reshape(-1).to(accumulator(vector.dtype))
    rows = scan(torch.nn.functional.pad(flat, (0, -len(flat) % ROW)).view(-1, ROW), 1)
    # If the rows' totals are many, this call comes back here.
    rows[1:] = combine(scan(rows[:-1, -1], 0)[:, None], rows[1:])
    return rows.view(-1)[: len(flat)].view(vector.shape).to(vector.dtype)
