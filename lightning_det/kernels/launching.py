"""Running a Triton kernel where that works. Each has a counterpart without Triton that gives the same bits."""

import importlib
import sys
import warnings
from typing import Any

import torch

_triton_failed = False


def launched(module: str, device: torch.device, *args: Any) -> bool:
    """Call ``launch(*args)`` of a module of this package. If this returns False, nothing was written."""
    global _triton_failed
    if device.type != "cuda" or _triton_failed:
        return False
    try:
        name = f"{__package__}.{module}"
        launch = (sys.modules.get(name) or importlib.import_module(name)).launch
        if device.index == torch._C._cuda_getDevice():
            launch(*args)
        else:
            with torch.cuda.device(device):
                launch(*args)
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
