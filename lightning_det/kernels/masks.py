"""Dropout masks that are the same on every device.

Element i, in row-major order, is kept if the i-th 32-bit word of Philox4x64-10 under the mask's key is at least
``p * 2**32``. The words are those of ``numpy.random.Philox(key=key)``, low half first.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lightning_det.kernels.launching import launched

_WORDS = 1 << 32


def draw_mask(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Take one key from the torch CPU generator, which is thus all the state there is."""
    key = torch.randint((1 << 63) - 1, (), device="cpu")
    return torch.ops.lightning_det.keep_mask.default(key, shape, p, device)


def keep_mask(key: Tensor, shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "Portable dropout draws on the host, so a CUDA graph would replay one mask for ever. "
            "Run dropout outside the graph, or pass portable_dropout=False."
        )
    mask = torch.empty(shape, dtype=torch.bool, device=device)
    threshold = min(round(p * _WORDS), _WORDS - 1)
    if mask.numel() and not launched("masks_triton", device, mask, int(key), threshold):
        count = math.prod(shape)
        words = np.random.Philox(key=int(key)).random_raw((count + 1) // 2).astype("<u8", copy=False).view("<u4")
        mask.copy_(torch.from_numpy(words[:count] >= threshold).view(shape))
    return mask


@cache
def define_operator() -> object:
    """An operator of its own keeps the mask opaque to tracing. It stays defined, since compiled code refers to it."""
    operator = torch.library.custom_op(
        "lightning_det::keep_mask", keep_mask, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    operator.register_fake(lambda key, shape, p, device: torch.empty(shape, dtype=torch.bool, device=device))
    return operator
