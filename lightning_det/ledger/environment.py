"""What must be equal for two runs to give the same bits."""

import importlib.metadata
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_det.compat.arithmetic import versions_alike
from lightning_det.kernels import ARITHMETIC_VERSION
from lightning_det.ledger.switches import describe_switches
from lightning_det.torch_internals.allocator import was_short_of_memory

# The version of this package's own arithmetic: its kernels, and the order in which gradients are summed.
ARITHMETIC = "lightning_det arithmetic"
_KERNEL_LIBRARIES = """
    accelerate apex bitsandbytes causal_conv1d deepspeed diffusers fbgemm_gpu fla flash_attn flash_attn_3 horovod
    liger_kernel mamba_ssm natten opt_einsum peft pyg_lib timm torch_geometric torch_scatter torch_sparse torchao
    torchmetrics transformer_engine transformers xformers
"""
_DATA_LIBRARIES = """
    PIL albumentations av cv2 datasets decord ffcv kornia lhotse librosa litdata monai nvidia.dali pandas scipy
    sentencepiece skimage sklearn soundfile streaming tiktoken tokenizers torchaudio torchcodec torchdata torchio
    torchvision webdataset
"""
_LIBRARIES = sorted(_KERNEL_LIBRARIES.split() + _DATA_LIBRARIES.split())
_NCCL_VARIABLES = tuple(
    f"NCCL_{name}" for name in ("ALGO", "PROTO", "MIN_NCHANNELS", "MAX_NCHANNELS", "NVLS_ENABLE", "COLLNET_ENABLE")
)
_ORDER = "order of sums"
_FIXED = "fixed"
_OF_BACKEND = ("backend", "NCCL", "nodes", "ranks on the node", *_NCCL_VARIABLES)
_MEMORY = "GPU memory"
_SHORT = "short"


def describe(device: torch.device) -> dict[str, Any]:
    described: dict[str, Any] = {
        ARITHMETIC: ARITHMETIC_VERSION,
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
            # Kernels split their sums by the number of multiprocessors, in which cards of one name can differ.
            "multiprocessors": torch.cuda.get_device_properties(device).multi_processor_count,
            "CUDA": torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version(),
            "Triton": _version_of_triton(),
        }
    else:
        described["accelerator"] = _model_of(device)
    libraries = {name: _version_of(name) for name in _LIBRARIES if sys.modules.get(name)}
    return described | describe_memory(device) | describe_switches(device) | libraries


def describe_memory(device: torch.device) -> dict[str, str]:
    """Empty until the GPU first runs short of memory, which may happen at any step."""
    return {_MEMORY: _SHORT} if was_short_of_memory(device) else {}


def _model_of(device: torch.device) -> str | None:
    if device.type == "mps":
        return torch.backends.mps.get_name()
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return name_of(device) if name_of else None


@cache
def _version_of_triton() -> str | None:
    """Imports Triton, since a run may otherwise load it only in its first backward pass."""
    try:
        importlib.import_module("triton")
    except ImportError:
        return None
    return _version_of("triton")


def _version_of(module: str) -> str:
    if version := getattr(sys.modules[module], "__version__", None):
        return str(version)
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(module)
    return ""


def describe_backend(nodes: int | None, ranks_on_node: int | None, *, has_fixed_order: bool) -> dict[str, Any]:
    """What the order of a backend's sums depends on."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return {}
    backend = str(dist.get_backend())
    has_nccl = dist.is_nccl_available() and backend != "gloo"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None
    values = (backend, nccl, nodes, ranks_on_node, *map(os.environ.get, _NCCL_VARIABLES))
    return dict(zip(_OF_BACKEND, values, strict=True)) | {_ORDER: _FIXED if has_fixed_order else "the backend's"}


def _has_same_arithmetic(recorded: dict[str, Any], current: dict[str, Any]) -> bool:
    if recorded.get(ARITHMETIC) == current.get(ARITHMETIC):
        return True
    uses_cuda_kernels = "CUDA" in recorded and recorded.get("kernels", True)
    alike = versions_alike(uses_cuda_kernels=uses_cuda_kernels, ranks=recorded.get("world size", 1))
    return recorded.get(ARITHMETIC) in alike and current.get(ARITHMETIC) in alike


def changes(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """An item that only one side has, such as a library that was not imported yet, is no change."""
    without_effect = [_ORDER]
    if recorded.get(_ORDER) == current.get(_ORDER) == _FIXED:
        without_effect += _OF_BACKEND
    if _has_same_arithmetic(recorded, current):
        without_effect.append(ARITHMETIC)
    changed = [
        f"{name} was {value} and is {current[name]}"
        for name, value in recorded.items()
        if current.get(name, value) != value and name not in without_effect
    ]
    return changed + shortages(recorded, current)


def shortages(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """A shortage counts as a change even if both runs had one, since each may have lacked another amount."""
    runs = {"the recorded run": recorded, "this run": current}
    return [
        f"{run} was short of GPU memory, so cuDNN may have taken other plans"
        for run, environment in runs.items()
        if environment.get(_MEMORY) == _SHORT
    ]
