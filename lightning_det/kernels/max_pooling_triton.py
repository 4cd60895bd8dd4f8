"""The backward pass of 3-D max pooling with overlapping windows, in Triton. Importing this module imports Triton.

Each input element visits the windows that cover it in their order, and so gets the bits of the segment sum.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher
from lightning_det.kernels.max_pooling import Window

_ELEMENTS = tl.constexpr(256)


def launch(result: Tensor, grad: Tensor, indices: Tensor, windows: Sequence[Window]) -> None:
    """``result`` is contiguous."""
    volume = result.shape[-3:].numel()
    programs = result.numel() // volume * -(-volume // _ELEMENTS.value)
    axes = zip(result.shape[-3:], grad.shape[-3:], windows, strict=True)
    numbers = [number for size, count, window in axes for number in (size, count, *window)]
    _gather(programs, 4, (result, grad.contiguous(), indices.contiguous()), tuple(numbers))


_NUMBERS = [f"{axis}_{name}" for axis in "zyx" for name in ("size", "count", *Window._fields)]


@Launcher
@triton.jit(do_not_specialize=["result", "grad", "indices", *_NUMBERS])
def _gather(
    result, grad, indices,
    z_size, z_count, z_extent, z_stride, z_padding,
    y_size, y_count, y_extent, y_stride, y_padding,
    x_size, x_count, x_extent, x_stride, x_padding,
):  # fmt: skip
    volume = z_size * y_size * x_size
    blocks = tl.cdiv(volume, _ELEMENTS)
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    place = tl.program_id(0) % blocks * _ELEMENTS + tl.arange(0, _ELEMENTS)
    z_first, z_end = _covering(place // x_size // y_size, z_count, z_extent, z_stride, z_padding)
    y_first, y_end = _covering(place // x_size % y_size, y_count, y_extent, y_stride, y_padding)
    x_first, x_end = _covering(place % x_size, x_count, x_extent, x_stride, x_padding)

    total = tl.zeros((_ELEMENTS,), tl.float64 if grad.dtype.element_ty.is_fp64() else tl.float32)
    for z in range(tl.cdiv(z_extent, z_stride)):
        for y in range(tl.cdiv(y_extent, y_stride)):
            row = ((plane * z_count + z_first + z) * y_count + y_first + y) * x_count + x_first
            row_covers = (z_first + z < z_end) & (y_first + y < y_end)
            for x in range(tl.cdiv(x_extent, x_stride)):
                chosen = tl.load(indices + row + x, row_covers & (x_first + x < x_end), -1)
                total += tl.load(grad + row + x, chosen == place, 0).to(total.dtype)
    tl.store(result + plane * volume + place, total.to(result.dtype.element_ty), place < volume)


@triton.jit
def _covering(position, count, extent, stride, padding):
    """Along one axis, the range of the windows that reach a position."""
    first = tl.maximum(position + padding - extent + stride, 0) // stride
    return first, tl.minimum((position + padding) // stride + 1, count)
