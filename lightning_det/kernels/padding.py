"""The backward pass of reflection and replication padding."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lightning_det.kernels.registry import replaces
from lightning_det.kernels.separable import Axis, Taps, pull_back

_OVERLOADS = [f"pad{spatial}d_backward{overload}" for spatial in (1, 2, 3) for overload in ("", ".grad_input")]


@replaces(*(f"reflection_{name}" for name in _OVERLOADS))
def reflection_pad_backward(grad_output: Tensor, self: Tensor, padding: Sequence[int]) -> Tensor | None:
    return _unpad(grad_output, self, padding, _reflected)


@replaces(*(f"replication_{name}" for name in _OVERLOADS))
def replication_pad_backward(grad_output: Tensor, self: Tensor, padding: Sequence[int]) -> Tensor | None:
    return _unpad(grad_output, self, padding, _replicated)


def _unpad(grad: Tensor, self: Tensor, padding: Sequence[int], taps: Callable[..., Taps]) -> Tensor | None:
    # The pairs start with the last dimension.
    pairs = list(zip(padding[::2], padding[1::2], strict=True))[::-1]
    growth = [0] * (self.ndim - len(pairs)) + [sum(pair) for pair in pairs]
    if list(grad.shape) != [size + more for size, more in zip(self.shape, growth, strict=True)]:
        return None
    return pull_back(grad, self.shape, [Axis(taps, (before,)) for before, _ in pairs])


def _reflected(outputs: Tensor, size: int, before: int) -> Taps:
    return Taps((size - 1 - (size - 1 - (outputs - before).abs()).abs()).clamp(min=0), None)


def _replicated(outputs: Tensor, size: int, before: int) -> Taps:
    return Taps((outputs - before).clamp(0, size - 1), None)
