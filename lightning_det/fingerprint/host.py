"""Digests of tensors in host memory."""

import ctypes
import functools
from typing import Any

import torch

from lightning_det.fingerprint.definition import digest_bytes
from lightning_det.fingerprint.layout import readable_layout

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest_on_host(tensor: Any) -> int | None:
    """Return the digest of an ordinary CPU tensor, and None for anything else."""
    layout = readable_layout(tensor)
    if layout is None or not tensor.is_cpu:
        return None
    if layout.steps:
        # As integers, because some dtypes have no copy kernel.
        tensor = tensor.detach().view(_INTEGER_OF_SIZE.get(layout.itemsize, tensor.dtype)).contiguous()
    # Tensor.numpy() is slower, lacks bfloat16, and makes the storage unresizable for good, which breaks FSDP.
    data = _buffer_type(layout.nbytes).from_address(tensor.data_ptr())
    return digest_bytes(layout.header, memoryview(data))


@functools.lru_cache(maxsize=1024)
def _buffer_type(nbytes: int) -> "type[ctypes.Array[ctypes.c_ubyte]]":
    return ctypes.c_ubyte * nbytes
