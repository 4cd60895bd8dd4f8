"""The backward pass of sampling an image or a volume at given points. Importing this module imports Triton.

A thread takes one point through all channels. It sums the point's gradient itself, and adds to the input's in fixed
point. ``sampling.py`` has the same taps in PyTorch's operators.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc, var-annotated"

import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels import fixed_point_triton as fixed_point
from lightning_det.kernels import sampling
from lightning_det.kernels.launcher import Launcher

_LINEAR, _NEAREST = tl.constexpr(sampling.LINEAR), tl.constexpr(sampling.NEAREST)
_ZEROS, _REFLECTION = tl.constexpr(sampling.ZEROS), tl.constexpr(sampling.REFLECTION)
_CORNERS, _PIXELS = tl.constexpr(sampling.CORNERS), tl.constexpr(sampling.PIXELS)
_POINTS = 128


def launch(
    of_input: Tensor | None, of_grid: Tensor, samples: Tensor | None, grad: Tensor, input: Tensor, grid: Tensor,
    interpolation: int, padding: int, units: int,
) -> None:  # fmt: skip
    """All but ``input`` are contiguous. ``samples`` is filled with the forward pass's result."""
    batch, channels, *sizes = input.shape
    axes, strides = len(sizes), input.stride()
    depth, height, width = sizes if axes == 3 else (1, *sizes)
    count = grid.numel() // axes
    sums = None if of_input is None else fixed_point.begin(grad, batch * channels, depth * height * width)
    words, steps = (None, 0.0) if sums is None else (sums.words, sums.steps)
    shape = batch, channels, count // batch, depth, height, width, *strides[:2], *strides[-3:]
    options = axes, interpolation, padding, units, _POINTS
    _spread(-(-count // _POINTS), 4, (words, of_grid, samples, grad, input, grid), (*shape, steps, *options))
    if sums is not None and of_input is not None:
        fixed_point.finish(sums, of_input)


_SIZES = ["batch", "channels", "points", "depth", "height", "width"]
_STRIDES = ["batch_stride", "channel_stride", "z_stride", "y_stride", "x_stride"]


@Launcher
@triton.jit(do_not_specialize=[*_SIZES, *_STRIDES])
def _spread(
    words, of_grid, samples, grad, input, grid, batch, channels, points, depth, height, width,
    batch_stride, channel_stride, z_stride, y_stride, x_stride, steps,
    AXES: tl.constexpr, INTERPOLATION: tl.constexpr, PADDING: tl.constexpr, UNITS: tl.constexpr, POINTS: tl.constexpr,
):  # fmt: skip
    number = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    image, size = number // points, depth.to(tl.int64) * height * width
    present = image < batch
    # The grid lists the last axis first.
    xs = _taps(tl.load(grid + number * AXES, present, 0), width, INTERPOLATION, PADDING, UNITS)
    ys = _taps(tl.load(grid + number * AXES + 1, present, 0), height, INTERPOLATION, PADDING, UNITS)
    zero = tl.zeros((POINTS,), tl.float32)
    if AXES == 3:
        zs = _taps(tl.load(grid + number * AXES + 2, present, 0), depth, INTERPOLATION, PADDING, UNITS)
    else:
        zs = (_tap(zero, zero + 1, zero, depth),)

    of_x, of_y, of_z = zero, zero, zero
    for channel in range(channels):
        plane = image * channels + channel
        at = (plane - image) * points + number
        g = tl.load(grad + at, present, 0).to(tl.float32)
        if words is not None:
            exponent = tl.load(words + size * batch * channels + plane, present, 0)
            term = fixed_point.in_steps(g, exponent, steps)
        values = input + image * batch_stride + (plane - image * channels) * channel_stride
        sample = zero
        for k in tl.static_range(len(zs)):
            for j in tl.static_range(len(ys)):
                for i in tl.static_range(len(xs)):
                    z, z_inside, z_weight, z_slope = zs[k]
                    y, y_inside, y_weight, y_slope = ys[j]
                    x, x_inside, x_weight, x_slope = xs[i]
                    inside, weight = present & z_inside & y_inside & x_inside, z_weight * y_weight * x_weight
                    value = tl.load(values + z * z_stride + y * y_stride + x * x_stride, inside, 0).to(tl.float32)
                    sample += value * weight
                    if INTERPOLATION != _NEAREST:
                        pull = tl.where(inside, value * g, 0)
                        of_x += pull * (z_weight * y_weight * x_slope)
                        of_y += pull * (z_weight * y_slope * x_weight)
                        of_z += pull * (z_slope * y_weight * x_weight)
                    if words is not None:
                        fixed_point.add(words + plane * size + (z * height + y) * width + x, term * weight, inside)
        if samples is not None:
            tl.store(samples + at, sample, present)
    tl.store(of_grid + number * AXES, of_x, present)
    tl.store(of_grid + number * AXES + 1, of_y, present)
    if AXES == 3:
        tl.store(of_grid + number * AXES + 2, of_z, present)


@triton.jit
def _taps(point, size, INTERPOLATION: tl.constexpr, PADDING: tl.constexpr, UNITS: tl.constexpr):
    point, extent = point.to(tl.float32), size.to(tl.float32)
    if UNITS == _PIXELS:
        coordinate, scale = point, 1.0
    elif UNITS == _CORNERS:
        coordinate, scale = (point + 1) * 0.5 * (extent - 1), (extent - 1) * 0.5
    else:
        coordinate, scale = ((point + 1) * extent - 1) * 0.5, extent * 0.5

    if INTERPOLATION == _LINEAR:
        coordinate, slope = _pad(coordinate, extent, PADDING, UNITS)
        left = tl.floor(coordinate)
        taps = (
            _tap(left, left + 1 - coordinate, -slope * scale, size),
            _tap(left + 1, coordinate - left, slope * scale, size),
        )
    elif INTERPOLATION == _NEAREST:
        coordinate, slope = _pad(coordinate, extent, PADDING, UNITS)
        left = tl.floor(coordinate)
        up = (coordinate - left > 0.5) | ((coordinate - left == 0.5) & _is_odd(left))
        taps = (_tap(tl.where(up, left + 1, left), tl.full(left.shape, 1, tl.float32), slope, size),)
    else:
        # Here the padding applies to each tap, and elsewhere to the coordinate.
        left, taps = tl.floor(coordinate), ()
        for shift in tl.static_range(-1, 3):
            position, _ = _pad(left + shift, extent, PADDING, UNITS)
            weight, slope = _cubic(tl.abs(coordinate - left - shift), shift == 0 or shift == 1)
            taps += (_tap(position, weight, slope * scale if shift <= 0 else -slope * scale, size),)
    return taps


@triton.jit
def _tap(position, weight, slope, size):
    """This also sets aside coordinates that are infinite or NaN."""
    inside = (position >= 0) & (position < size) & (weight == weight)
    return tl.where(inside, position, 0).to(tl.int64), inside, tl.where(inside, weight, 0), tl.where(inside, slope, 0)


@triton.jit
def _pad(coordinate, extent, PADDING: tl.constexpr, UNITS: tl.constexpr):
    """The coordinate that the padding mode reads in place of the given one, and the derivative of that."""
    slope = tl.full(coordinate.shape, 1, tl.float32)
    if PADDING == _REFLECTION:
        low: tl.constexpr = 0.0 if UNITS == _CORNERS else -0.5
        span = tl.maximum(extent - 1 - 2 * low, 1)
        distance = tl.abs(coordinate - low)
        flips = tl.floor(distance / span)
        rest, flipped = distance - flips * span, _is_odd(flips)
        slope = tl.where(flipped == (coordinate < low), slope, -1)
        coordinate = tl.where(flipped, span - rest, rest) + low
    if PADDING != _ZEROS:
        slope = tl.where((coordinate > 0) & (coordinate < extent - 1), slope, 0)
        coordinate = tl.where(coordinate < 0, 0, tl.where(coordinate > extent - 1, extent - 1, coordinate))
    return coordinate, slope


@triton.jit
def _is_odd(whole):
    return tl.floor(whole * 0.5) * 2 != whole


@triton.jit
def _cubic(distance, NEAR: tl.constexpr):
    """The cubic convolution filter with a = -0.75, and its derivative."""
    if NEAR:
        weight, slope = (1.25 * distance - 2.25) * distance * distance + 1, (3.75 * distance - 4.5) * distance
    else:
        weight, slope = ((3.75 - 0.75 * distance) * distance - 6) * distance + 3, (7.5 - 2.25 * distance) * distance - 6
    return weight, slope
