"""The per-pixel negative log likelihood behind ``cross_entropy``."""

import torch
from torch import Tensor

from lightning_det.kernels.registry import replaces
from lightning_det.kernels.segments import accumulator

_NONE, _MEAN, _SUM = range(3)


@replaces("nll_loss2d_forward", "nll_loss2d_forward.output")
def nll_loss2d_forward(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor] | None:
    """Only PyTorch's reduction is atomic, so its per-pixel losses are kept, and with them its checks."""
    if reduction == _NONE:
        return None
    wide = accumulator(self.dtype)
    losses, _ = torch.ops.aten.nll_loss2d_forward.default(self, target, weight, _NONE, ignore_index)
    counted = target.long() != ignore_index
    if weight is None:
        total_weight = counted.sum().to(wide)
    else:
        total_weight = weight.take(target.long().where(counted, 0)).where(counted, 0).sum(dtype=wide)
    total = losses.sum(dtype=wide)
    return (total / total_weight if reduction == _MEAN else total).to(self.dtype), total_weight.to(self.dtype)
