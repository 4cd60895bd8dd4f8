"""A round trip through the CPU, whose kernels are deterministic. It waits for the device and is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def on_host(operator: Callable[..., Any], grad: Tensor, *args: Any) -> Any:
    """The results of a backward operator, on the device and with the dtype of ``grad``."""
    results = operator(*map(_to_host, (grad, *args)))
    if isinstance(results, Tensor):
        return results.to(grad)
    return tuple(result.to(grad) for result in results)


def _to_host(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.cpu().float() if value.dtype in _HALVES else value.cpu()
