"""Sums in 64-bit fixed point, in Triton. Importing this module imports Triton.

Integers add up to the same bits in any order, so these sums may use atomics. Each plane has its own unit, taken from
its largest finite term. A sum's two lowest bits say whether it has met either infinity; a NaN counts as both.
"""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment, misc"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_det.kernels.launcher import Launcher

# What is left of 64 bits beside the sign, the infinities, and terms of up to 16 times the unit.
_BITS = 57
_BLOCK = 1024
_NOT_FINITE = tl.constexpr(255)
# The inverse of a larger unit would be no normal number.
_LARGEST_EXPONENT = tl.constexpr(252)


class Sums(NamedTuple):
    """``words`` holds each plane's sums, and then each plane's exponent. A unit is ``steps`` of the integers."""

    words: Tensor
    planes: int
    size: int
    steps: float


def begin(values: Tensor, planes: int, size: int) -> Sums:
    """Zeros, for terms that are each plane's ``values`` times weights. One value's weights add up to at most 4."""
    count = values.numel() // planes
    words = values.new_zeros(planes * (size + 1), dtype=torch.int64)
    columns = 128 if count <= 256 else _BLOCK
    rows = _BLOCK // columns
    _find_exponents(-(-planes // rows) * -(-count // columns), 4, (words, values), (planes, size, count, rows, columns))
    return Sums(words, planes, size, 2.0 ** (_BITS - count.bit_length()))


def finish(sums: Sums, result: Tensor) -> None:
    words, planes, size, steps = sums
    _to_floats(-(-planes * size // _BLOCK), 4, (result, words), (planes * size, size, 1 / steps, _BLOCK))


@Launcher
@triton.jit(do_not_specialize=["planes", "size", "count"])
def _find_exponents(words, values, planes, size, count, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = tl.cdiv(count, COLUMNS)
    plane = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    terms = tl.load(values + plane[:, None] * count + column, (plane[:, None] < planes) & (column < count), 0)
    exponents = _exponent(terms.to(tl.float32))
    largest = tl.minimum(tl.max(tl.where(exponents == _NOT_FINITE, 0, exponents), 1), _LARGEST_EXPONENT)
    tl.atomic_max(words + planes.to(tl.int64) * size + plane, largest.to(tl.int64), plane < planes, sem="relaxed")


@triton.jit
def in_steps(values, exponent, steps):
    """The values as multiples of their plane's step. Powers of two scale them without rounding."""
    return values * ((253 - exponent.to(tl.int32)) << 23).to(tl.float32, bitcast=True) * steps


@triton.jit
def add(sums, terms, mask):
    """``terms`` are in steps."""
    finite = _exponent(terms) != _NOT_FINITE
    whole = tl.where(finite, terms, 0).to(tl.int64)
    tl.atomic_add(sums, whole * 4, mask & (whole != 0), sem="relaxed")
    infinities = tl.where(terms > 0, 1, tl.where(terms < 0, 2, 3))
    tl.atomic_or(sums, infinities.to(tl.int64), mask & ~finite, sem="relaxed")


@Launcher
@triton.jit(do_not_specialize=["count", "size"])
def _to_floats(result, words, count, size, step, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    at = first + tl.arange(0, BLOCK)
    # Only the block's start needs a long division.
    plane = first // size + ((first % size).to(size.dtype) + tl.arange(0, BLOCK)) // size
    sums, exponent = tl.load(words + at, at < count, 0), tl.load(words + count + plane, at < count, 0)
    values = (sums >> 2).to(tl.float32) * step * ((exponent.to(tl.int32) + 1) << 23).to(tl.float32, bitcast=True)
    values += tl.where((sums & 1) != 0, float("inf"), 0.0) - tl.where((sums & 2) != 0, float("inf"), 0.0)
    tl.store(result + at, values.to(result.dtype.element_ty), at < count)


@triton.jit
def _exponent(values):
    return (values.to(tl.int32, bitcast=True) >> 23) & 255
