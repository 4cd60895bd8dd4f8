"""The backward passes of torchvision's operators, by a round trip through the CPU.

They are registered for the BackendSelect key, which comes just before the device's and which torchvision leaves free.
A CUDA kernel would be overridden by torchvision's own if that is imported later.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from lightning_det.kernels.host import on_host
from lightning_det.kernels.registry import kernel

OPERATORS = (
    "_deform_conv2d_backward",
    "_roi_align_backward",
    "_roi_pool_backward",
    "_ps_roi_align_backward",
    "_ps_roi_pool_backward",
)


def register(library: Library) -> None:
    for name in OPERATORS:
        library.impl(name, kernel(partial(_backward, name), partial(_stock, name)), "BackendSelect", with_keyset=True)


def _backward(name: str, grad: Tensor, *args: Any) -> Any:
    return on_host(getattr(torch.ops.torchvision, name).default, grad, *args) if grad.is_cuda else None


def _stock(name: str, keys: torch.DispatchKeySet, *args: Any) -> Any:
    return getattr(torch.ops.torchvision, name).default.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)
