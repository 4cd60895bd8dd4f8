"""The backward pass of linear and cubic resizing, with and without antialiasing.

Coordinates are computed in the precision of the forward kernel, so the gradient belongs to the output it gave.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_det.kernels.registry import replaces
from lightning_det.kernels.segments import accumulator
from lightning_det.kernels.separable import Axis, Taps, is_channels_last, memory_format, pull_back


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """The cubic convolution filter at a non-negative distance."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return near.where(distance <= 1, far).where(distance < 2, 0)


def _backward(
    taps: Callable[..., Taps],
    follows_layout: bool,
    grad_output: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    align_corners: bool,
    *factors: float | None,
) -> Tensor | None:
    if list(grad_output.shape) != [*input_size[:2], *output_size]:
        return None
    channels_last = follows_layout and is_channels_last(grad_output, len(output_size))
    if list(input_size[2:]) == list(output_size):
        # The forward kernels copy in this case, whatever the scale factors say.
        return grad_output.clone(memory_format=memory_format(len(input_size), channels_last))
    dtype = accumulator(grad_output.dtype)
    axes = [
        Axis(taps, (_step(size, count, align_corners, factor, dtype), align_corners, dtype))
        for size, count, factor in zip(input_size[2:], output_size, [*factors, None, None, None], strict=False)
    ]
    return pull_back(grad_output, input_size, axes, channels_last)


def _step(size: int, count: int, align_corners: bool, factor: float | None, dtype: torch.dtype) -> float:
    """The distance in the input between two neighbouring outputs."""
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0.0
    else:
        step = 1 / factor if factor and factor > 0 else size / count
    return step if dtype == torch.float64 else float(np.float32(step))


def _coordinates(outputs: Tensor, step: float, align_corners: bool, dtype: torch.dtype) -> Tensor:
    # Rounded once, like the kernel's fused multiply-add.
    exact = outputs.double() * step if align_corners else (outputs.double() + 0.5) * step - 0.5
    return exact.to(dtype)


def _linear(outputs: Tensor, size: int, step: float, align_corners: bool, dtype: torch.dtype) -> Taps:
    coordinates = _coordinates(outputs, step, align_corners, dtype).clamp(min=0)
    left = coordinates.floor()
    fraction = coordinates - left
    positions = left.long() + torch.arange(2, device=outputs.device)
    return Taps(positions.clamp(max=size - 1), torch.cat([1 - fraction, fraction], 1))


def _cubic(outputs: Tensor, size: int, step: float, align_corners: bool, dtype: torch.dtype) -> Taps:
    coordinates = _coordinates(outputs, step, align_corners, dtype)
    left, shifts = coordinates.floor(), torch.arange(-1, 3, device=outputs.device)
    return Taps((left.long() + shifts).clamp(0, size - 1), cubic((coordinates - left - shifts).abs()))


def _antialiased(radius: int, outputs: Tensor, size: int, step: float, align_corners: bool, dtype: torch.dtype) -> Taps:
    stretch = max(step, 1.0)
    centres = ((outputs.double() + 0.5) * step).to(dtype)
    start = (centres - radius * stretch + 0.5).long().clamp(min=0)
    end = (centres + radius * stretch + 0.5).long().clamp(max=size)
    positions = start + torch.arange(2 * math.ceil(radius * stretch) + 1, device=outputs.device)
    distances = ((positions - centres + 0.5) / stretch).abs()
    weights = ((1 - distances).clamp(min=0) if radius == 1 else cubic(distances, -0.5)).where(positions < end, 0)
    totals = weights.sum(1, keepdim=True)
    return Taps(positions.where(positions < end, size), weights / totals.where(totals != 0, 1))


def _enter(name: str, taps: Callable[..., Taps], follows_layout: bool = False) -> None:
    replaces(name, f"{name}.grad_input")(partial(_backward, taps, follows_layout))


# Which operators give a channels-last gradient is part of their contract with torch.compile.
_enter("upsample_linear1d_backward", _linear)
_enter("upsample_bilinear2d_backward", _linear, follows_layout=True)
_enter("upsample_trilinear3d_backward", _linear, follows_layout=True)
_enter("upsample_bicubic2d_backward", _cubic)
_enter("_upsample_bilinear2d_aa_backward", partial(_antialiased, 1), follows_layout=True)
_enter("_upsample_bicubic2d_aa_backward", partial(_antialiased, 2))
