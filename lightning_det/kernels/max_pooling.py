"""The backward pass of max pooling, and unpooling: values sent to the positions that pooling recorded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_det.kernels import scratch
from lightning_det.kernels.average_pooling import per_axis
from lightning_det.kernels.launching import launched, may_launch
from lightning_det.kernels.registry import replaces
from lightning_det.kernels.scatter import reduce_into
from lightning_det.kernels.segments import sorting_cost
from lightning_det.kernels.separable import is_channels_last, memory_format

# Where no more windows cover an element, visiting them all is quicker than sorting the recorded positions.
_MOST_COVERING = 64
# That kernel numbers a volume's elements in 32 bits.
_LARGEST_VOLUME = 1 << 30


class Window(NamedTuple):
    """Along one axis."""

    extent: int
    stride: int
    padding: int


@replaces("adaptive_max_pool2d_backward", "adaptive_max_pool2d_backward.grad_input")
def adaptive_max_pool2d_backward(grad_output: Tensor, self: Tensor, indices: Tensor) -> Tensor | None:
    disjoint = _divides(grad_output.shape[-2:], self.shape[-2:])
    return _route(grad_output, self, indices, 2, disjoint, is_channels_last(self, 2))


@replaces("adaptive_max_pool3d_backward", "adaptive_max_pool3d_backward.grad_input")
def adaptive_max_pool3d_backward(grad_output: Tensor, self: Tensor, indices: Tensor) -> Tensor | None:
    return _route(grad_output, self, indices, 3, _divides(grad_output.shape[-3:], self.shape[-3:]))


@replaces("max_pool3d_with_indices_backward", "max_pool3d_with_indices_backward.grad_input")
def max_pool3d_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor | None:
    options = zip(*map(per_axis, (kernel_size, stride or kernel_size, padding, dilation)), strict=True)
    windows = [Window((kernel - 1) * spacing + 1, step, before) for kernel, step, before, spacing in options]
    covering = math.prod(math.ceil(window.extent / window.stride) for window in windows)
    is_small = covering <= _MOST_COVERING and self.shape[-3:].numel() <= _LARGEST_VOLUME
    gathers = covering > 1 and is_small and self.numel() and may_launch(self.device)
    return _route(grad_output, self, indices, 3, covering == 1, is_channels_last(self, 3), windows if gathers else ())


@replaces(*(f"fractional_max_pool{n}d_backward{overload}" for n in (2, 3) for overload in ("", ".grad_input")))
def fractional_max_pool_backward(
    grad_output: Tensor, self: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], indices: Tensor
) -> Tensor | None:
    return _route(grad_output, self, indices, len(output_size), disjoint=False)


@replaces("max_unpool2d", "max_unpool2d.out", "max_unpool3d", "max_unpool3d.out", refused_on_cpu=True)
def max_unpool(self: Tensor, indices: Tensor, output_size: Sequence[int], *window: Sequence[int]) -> Tensor:
    """Of the values with one index, the last wins."""
    spatial = 3 if window else 2
    # PyTorch refuses before it looks at the arguments, so their faults have to be named here.
    if (indices.dtype, indices.shape, indices.device) != (torch.int64, self.shape, self.device):
        raise RuntimeError(
            f"max_unpool{spatial}d: expected int64 indices of shape {list(self.shape)} on {self.device}, as max "
            f"pooling returns them, but got {indices.dtype} of shape {list(indices.shape)} on {indices.device}."
        )
    if self.ndim - spatial not in (1, 2) or 0 in self.shape[1:] or len(output_size) != spatial or min(output_size) < 0:
        raise RuntimeError(
            f"max_unpool{spatial}d: expected an input of {spatial + 1} or {spatial + 2} dimensions, of which only the "
            f"first may be empty, and {spatial} non-negative output sizes, but got {list(self.shape)} and "
            f"{output_size}."
        )

    def of_planes(values: Tensor, places: Tensor) -> Tensor:
        values, places = values.flatten(-spatial), places.flatten(-spatial)
        numbers = torch.arange(values.size(-1), device=self.device).expand_as(places)
        winners = places.new_full((*places.shape[:-1], math.prod(output_size)), -1)
        winners.scatter_reduce_(-1, places, numbers, "amax")
        empty = winners < 0
        return values.gather(-1, winners.clamp_(min=0)).masked_fill_(empty, 0).unflatten(-1, output_size)

    # Only the CPU's kernel keeps the channels last.
    layout = memory_format(self.ndim, self.is_cpu and spatial == 2 and is_channels_last(self, 2))
    cost = math.prod(output_size) * (indices.itemsize + 1) + math.prod(self.shape[-spatial:]) * 2 * indices.itemsize
    return scratch.by_planes(of_planes, [self, indices], (*self.shape[:-spatial], *output_size), spatial, cost, layout)


def _route(
    grad: Tensor, self: Tensor, indices: Tensor, spatial: int,
    disjoint: bool, channels_last: bool = False, windows: Sequence[Window] = (),
) -> Tensor | None:  # fmt: skip
    """With ``windows``, each element gathers from those that cover it, and nothing is sorted."""
    if grad.shape != indices.shape or grad.shape[:-spatial] != self.shape[:-spatial]:
        return None
    if (indices.dtype, indices.device) != (torch.int64, grad.device):
        return None
    size = self.shape[-spatial:]

    def of_planes(values: Tensor, places: Tensor) -> Tensor:
        result = values.new_empty(*values.shape[:-spatial], *size)
        if windows and launched("max_pooling_triton", self.device, result, values, places, windows):
            return result
        result.zero_()
        if not values.numel():
            return result
        target, places, values = (tensor.flatten(-spatial).flatten(0, -2) for tensor in (result, places, values))
        if disjoint:
            # Each place gets at most one value, so its maximum is that value, and needs no sort.
            target.scatter_reduce_(1, places, values, "amax", include_self=False)
        else:
            reduce_into(target, 1, places, values)
        return result

    # A plane's scratch: the contiguous copies that gathering reads, or else the sort.
    terms = math.prod(grad.shape[-spatial:])
    if windows:
        cost = sum(terms * each.itemsize for each in (grad, indices) if not each.is_contiguous())
    else:
        cost = 0 if disjoint else sorting_cost(terms, math.prod(size))
    if channels_last:
        cost += math.prod(size) * grad.itemsize
    layout = memory_format(self.ndim, channels_last)
    return scratch.by_planes(of_planes, [grad, indices], self.shape, spatial, cost, layout)


def _divides(outputs: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(count and size % count == 0 for count, size in zip(outputs, sizes, strict=False))
