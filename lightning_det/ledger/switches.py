"""The settings of PyTorch and of its libraries that change bits. Each belongs to a run's environment."""

import os
import sys
from operator import attrgetter
from typing import Any

import torch
import torch.backends.opt_einsum

from lightning_det.mode import FLASH_ATTENTION

# Paths below `torch.backends`. The CPU's switches matter on any device, since the data is prepared on the CPU.
_OF_CPU = (
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
    "opt_einsum.enabled",
    "opt_einsum.strategy",
    "mha.get_fastpath_enabled",
    # These three choose the attention kernel on a CPU too.
    "cuda.flash_sdp_enabled",
    "cuda.math_sdp_enabled",
    "cuda.fp16_bf16_reduction_math_sdp_allowed",
)
_OF_CUDA = (
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction_split_k",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction_split_k",
    "cuda.preferred_blas_library",
    "cuda.preferred_linalg_library",
    "cuda.mem_efficient_sdp_enabled",
    "cuda.cudnn_sdp_enabled",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.rnn.fp32_precision",
)
_VARIABLES_OF_CPU = (
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_DEFAULT_FPMATH_MODE",
)
_VARIABLES_OF_CUDA = (
    "CUBLAS_WORKSPACE_CONFIG",
    FLASH_ATTENTION,
    "CUBLASLT_WORKSPACE_SIZE",
    "DISABLE_ADDMM_CUDA_LT",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
    "TORCH_CUDNN_V8_API_DISABLED",
    "TRITON_DEFAULT_FP_FUSION",
    "TRITON_F32_DEFAULT",
)


def describe_switches(device: torch.device) -> dict[str, Any]:
    described = _read(_OF_CPU, _VARIABLES_OF_CPU)
    # `torch.set_flush_denormal` has no getter, but acts on Python's own arithmetic too.
    described["flush_denormal"] = sys.float_info.min / 2 == 0
    if device.type == "cuda":
        described["float32 matmul precision"] = torch.backends.cuda.matmul.fp32_precision
        described["float32 convolution precision"] = attrgetter("cudnn.conv.fp32_precision")(torch.backends)
        described |= _read(_OF_CUDA, _VARIABLES_OF_CUDA)
    return described


def _read(paths: tuple[str, ...], variables: tuple[str, ...]) -> dict[str, Any]:
    return {path: _value_at(path) for path in paths} | {name: os.environ.get(name) for name in variables}


def _value_at(path: str) -> Any:
    found = attrgetter(path)(torch.backends)
    value = found() if callable(found) else found
    return getattr(value, "name", value)  # a preferred library is given as an enum
