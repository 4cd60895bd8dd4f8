"""The backward pass of average pooling."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_det.kernels.registry import replaces
from lightning_det.kernels.separable import Axis, Taps, is_channels_last, pull_back


@replaces("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool2d_backward(grad_output: Tensor, self: Tensor) -> Tensor | None:
    if self.ndim < 3 or grad_output.shape[:-2] != self.shape[:-2]:
        return None
    return pull_back(grad_output, self.shape, [Axis(_adaptive)] * 2, is_channels_last(self, 2))


@replaces("_adaptive_avg_pool3d_backward", "adaptive_avg_pool3d_backward.grad_input")
def adaptive_avg_pool3d_backward(grad_output: Tensor, self: Tensor) -> Tensor | None:
    if self.ndim < 4 or grad_output.shape[:-3] != self.shape[:-3]:
        return None
    return pull_back(grad_output, self.shape, [Axis(_adaptive)] * 3)


@replaces("avg_pool3d_backward", "avg_pool3d_backward.grad_input")
def avg_pool3d_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor | None:
    if self.ndim < 4 or grad_output.shape[:-3] != self.shape[:-3]:
        return None
    divisors = (divisor_override, 1, 1) if divisor_override else (None,) * 3
    windows = zip(*map(per_axis, (kernel_size, stride or kernel_size, padding)), divisors, strict=True)
    return pull_back(grad_output, self.shape, [Axis(_sliding, (*window, count_include_pad)) for window in windows])


def per_axis(values: Sequence[int]) -> list[int]:
    """An option of 3-D pooling, which may be given once for all axes."""
    return list(values) * 3 if len(values) == 1 else list(values)


def _adaptive(outputs: Tensor, size: int) -> Taps:
    count = len(outputs)
    start, end = outputs * size // count, ((outputs + 1) * size + count - 1) // count
    positions = start + torch.arange(size // count + 2, device=outputs.device)
    return Taps(positions.where(positions < end, size), 1 / (end - start).double())


def _sliding(
    outputs: Tensor, size: int, kernel: int, stride: int, padding: int, divisor: int | None, count_padding: bool
) -> Taps:
    positions = outputs * stride - padding + torch.arange(kernel, device=outputs.device)
    inside = (positions >= 0) & (positions < size)
    counts = (positions < size + padding if count_padding else inside).sum(1, keepdim=True)
    if divisor is not None:
        counts.fill_(divisor)
    return Taps(positions.where(inside, size), 1 / counts.double())
