"""Running a Triton kernel where that works."""

import importlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

_triton_failed = False


def launch(module: str, device: torch.device, *args: Any) -> Any:
    """Call ``launch(*args)`` of a module of this package, which is imported only now because it imports Triton."""
    name = f"{__package__}.{module}"
    return call_on(device, (sys.modules.get(name) or importlib.import_module(name)).launch, *args)


def call_on(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Triton launches on the current device."""
    if device.index == torch._C._cuda_getDevice():
        return function(*args)
    with torch.cuda.device(device):
        return function(*args)


def may_launch(device: torch.device) -> bool:
    """Whether ``launched`` will try."""
    return device.type == "cuda" and not _triton_failed


def launched(module: str, device: torch.device, *args: Any) -> bool:
    """For a kernel whose counterpart without Triton gives the same bits. If this returns False, nothing was written."""
    global _triton_failed
    if not may_launch(device):
        return False
    try:
        launch(module, device, *args)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        # After a failed index check every launch fails, and that is no fault of Triton's: let it surface here.
        torch.cuda.synchronize(device)
        _triton_failed = True
        warnings.warn(
            f"lightning_det: its Triton kernels cannot run ({type(error).__name__}: {error}), so slower ones made of "
            "PyTorch operators take over. The results are the same. For full speed, install Triton and a C compiler.",
            stacklevel=2,
        )
        return False
    return True


def has_triton(device: torch.device) -> bool:
    """Whether to take the Triton kernels that have no counterpart with the same bits."""
    return device.type == "cuda" and _probe(device)


@cache
def _probe(device: torch.device) -> bool:
    """Asked once, so that a process never changes its arithmetic halfway."""
    try:
        if torch.version.hip:
            raise NotImplementedError("they are written for NVIDIA GPUs")
        # The first call may come while the compiler traces, and its fake tensors have no memory to launch on.
        with _disable_current_modes():
            launch("probe_triton", device)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        torch.cuda.synchronize(device)
        warnings.warn(
            f"lightning_det: its Triton kernels cannot run ({type(error).__name__}: {error}), so attention, "
            "grid_sample, ctc_loss and torchvision's operators take slower routes. Those repeat too, but round "
            "differently, so the run cannot be resumed exactly where Triton works. For full speed, install Triton and "
            "a C compiler.",
            stacklevel=2,
        )
        return False
    return True
