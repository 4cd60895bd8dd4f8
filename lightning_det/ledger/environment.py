"""What must be equal for two runs to give the same bits."""

import os
import platform
import sys
from typing import Any

import numpy as np
import torch

from lightning_det.kernels import arithmetic_in_force
from lightning_det.mode import CUBLAS

# The version of this package's own arithmetic: its kernels, and the order in which gradients are summed.
ARITHMETIC = "lightning_det arithmetic"
_LIBRARIES = ("albumentations", "horovod", "timm", "torch_geometric", "torchmetrics", "torchvision", "transformers")


def describe(device: torch.device) -> dict[str, Any]:
    described: dict[str, Any] = {
        ARITHMETIC: arithmetic_in_force(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "threads": torch.get_num_threads(),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "device": device.type,
    }
    if device.type == "cpu":
        described["CPU"] = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    elif device.type == "cuda":
        described |= {
            "device": torch.cuda.get_device_name(device),
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "float32 matmul precision": torch.backends.cuda.matmul.fp32_precision,
            "float32 convolution precision": torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            CUBLAS: os.environ.get(CUBLAS),
        }
    loaded = filter(sys.modules.__contains__, _LIBRARIES)
    return described | {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded}


def changes(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """An item that only one side has, such as a library that was not imported yet, is no change."""
    return [
        f"{name} was {value} and is {current[name]}"
        for name, value in recorded.items()
        if current.get(name, value) != value
    ]
