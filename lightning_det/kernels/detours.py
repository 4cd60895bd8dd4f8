"""In deterministic mode ``F.interpolate`` and ``F.pad`` avoid some operators on a GPU, in Python, for slow
decompositions. This leads them back to the operators, whose backward passes are replaced.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions


def close(undo: ExitStack) -> None:
    """Until ``undo`` is closed."""
    for name, operator in (("_upsample_linear_vec", _resize), ("_replication_pad", _replicate)):
        if (decomposition := getattr(decompositions, name, None)) is not None:
            setattr(decompositions, name, _preferring(operator, decomposition))
            undo.callback(setattr, decompositions, name, decomposition)


def _preferring(operator: Callable[..., Tensor], decomposition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def choose(input: Tensor, *options: Any) -> Tensor:
        # The compiler decomposes these operators in any case.
        direct = input.is_cuda and input.is_floating_point() and not torch.compiler.is_compiling()
        return operator(input, *options) if direct else decomposition(input, *options)

    return choose


def _resize(input: Tensor, *options: Any) -> Tensor:
    operators = torch._C._nn.upsample_linear1d, torch._C._nn.upsample_bilinear2d, torch._C._nn.upsample_trilinear3d
    return operators[input.ndim - 3](input, *options)


def _replicate(input: Tensor, padding: Sequence[int]) -> Tensor:
    return torch._C._nn.pad(input, padding, "replicate")
