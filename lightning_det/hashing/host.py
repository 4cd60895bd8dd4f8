"""Digests of tensors in host memory."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from lightning_det.hashing.definition import digest_bytes, pack
from lightning_det.hashing.layout import Layout, readable_layout

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ADDRESS = type(ctypes.Array).from_address  # of any type of array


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


class HostReader:
    """Hashes contiguous CPU tensors of given layouts."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self._headers = [layout.header for layout in layouts]
        self._buffer_types = [_buffer_type(layout.nbytes) for layout in layouts]
        # Beside a model on a GPU, the host has only Adam's step counts: many numbers, and mostly all equal.
        is_scalar = layouts[0].nbytes == layouts[0].itemsize
        self._are_counts = is_scalar and len(layouts) > 1 and len(set(self._headers)) == 1
        self._addresses: list[int] | None = None
        self._memory: list[memoryview] = []

    def read(self, addresses: list[int]) -> list[int] | bytes:
        if addresses is not self._addresses:
            self._memory = [memoryview(buffer) for buffer in map(_AT_ADDRESS, self._buffer_types, addresses)]
            self._addresses = addresses
        memory = self._memory
        if self._are_counts and b"".join(memory) == memory[0].tobytes() * len(memory):
            return pack([digest_bytes(self._headers[0], memory[0])]) * len(memory)
        return list(map(digest_bytes, self._headers, memory))


@functools.lru_cache(maxsize=1024)
def _buffer_type(nbytes: int) -> "type[ctypes.Array[ctypes.c_ubyte]]":
    return ctypes.c_ubyte * nbytes
