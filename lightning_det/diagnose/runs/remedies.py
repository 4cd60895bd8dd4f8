"""What to do about an operator that is known to vary."""

import re
from typing import Any

from lightning_det.diagnose.trace.places import Place
from lightning_det.kernels.registry import REPLACEMENTS

_KERNELS = "lightning_det has a deterministic kernel for it. Leave out --no-kernels and kernels=False."
_WARN_ONLY = "warn_only=True lets PyTorch choose kernels that vary. Remove that option."
_BY_NAME = {
    "aten::.*attention": "Run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
    "aten::.*ctc_loss": "Compute the CTC loss on CPU tensors.",
    "aten::.*(conv|cudnn)": "Make sure that nothing sets torch.backends.cudnn.benchmark once training has begun.",
    r"aten::(.*(index_put|index_copy|unpool)|put|scatter_?$)": "Repeated indices race. Make them unique.",
    "aten::(sort|topk|kthvalue|median|nanmedian|mode)": "Ties fall either way. Use torch.sort(..., stable=True).",
    "aten::(mm|addmm|bmm|baddbmm|mv|dot)$": (
        "Export CUBLAS_WORKSPACE_CONFIG=:4096:8 on a GPU, or MKL_CBWR=AUTO on a CPU, before the script starts."
    ),
    "torch_(scatter|sparse|cluster)::": "It adds atomically. Use Tensor.scatter_reduce, index_add or torch.sparse.mm.",
}


def remedy_for(place: Place, environment: dict[str, Any]) -> str:
    name = place["operator"]
    replaced = {f"aten::{item.operator.partition('.')[0]}" for item in REPLACEMENTS if not item.layout}
    is_product = place["sparse"] and re.match("aten::.*(mm|mv)", name)
    if not environment["kernels"] and (is_product or name in replaced or name.startswith("torchvision::")):
        return _KERNELS
    if environment["warn_only"] and name.startswith("aten::"):
        return _WARN_ONLY
    if place["sparse"]:
        return "Use dense tensors here, or run it on CPU tensors."
    if known := next((remedy for pattern, remedy in _BY_NAME.items() if re.match(pattern, name)), None):
        return known
    if name.startswith("aten::"):
        return "Run it on CPU tensors, or write it with other operators."
    return "PyTorch's flags do not reach into a custom operator. Look in it for atomic sums and unseeded draws."
