"""Launches of Triton kernels that cost the host little."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

_REMEMBERED_CALLS = 1024
# Whether a product and a sum are rounded once. Triton's default depends on its release and on a variable.
PINNED = {"enable_fp_fusion": True}

Tensors = tuple[Tensor | None, ...]


class Launcher:
    """Launches a Triton kernel whose tensors precede its other arguments.

    Triton inspects every argument at each launch to find the compiled version, which takes longer than a small kernel
    runs. This remembers the version for calls that it has seen, whatever their ``do_not_specialize`` sizes.
    """

    def __init__(self, kernel: Any, **options: object) -> None:
        self._kernel = kernel
        self._options = PINNED | options
        self._specialized = [not parameter.do_not_specialize for parameter in kernel.params]
        self._versions: dict[tuple[object, ...], Any] = {}

    def __call__(self, programs: int, warps: int, tensors: Tensors, others: tuple[float, ...]) -> None:
        device = torch._C._cuda_getDevice()
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Of a tensor, Triton compiles in the dtype and whether it is aligned to 16 bytes.
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        # Even a size that is not compiled in decides the width of its integer.
        numbers = tuple(compress(others, self._specialized[len(tensors) :])) if max(others) < 1 << 31 else others
        call = (device, warps, numbers, *dtypes, *[address and address % 16 for address in addresses])
        if (version := self._versions.get(call)) is not None:
            _run(version, programs, device, *addresses, *others)
            return
        if len(self._versions) >= _REMEMBERED_CALLS:
            self._versions.clear()
        self._versions[call] = self._kernel[(programs,)](*tensors, *others, num_warps=warps, **self._options)


class PreparedLaunch:
    """Launches of one compiled version of a kernel, whose tensors precede its other arguments.

    Its owner keeps the same all that Triton compiles in: the device, the dtypes, the alignments and the constants.
    """

    def __init__(self, kernel: Any, **options: object) -> None:
        self._kernel = kernel
        self._options = PINNED | options
        self._version: Any = None

    def __call__(self, programs: int, tensors: Tensors, *others: Any) -> None:
        if self._version is None:
            self._version = self._kernel[(programs,)](*tensors, *others, **self._options)
            return
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        _run(self._version, programs, torch._C._cuda_getDevice(), *addresses, *others)


def _run(version: Any, programs: int, device: int, *arguments: Any) -> None:
    """As ``torch.compile`` does it: without the hooks of Triton's profiler."""
    stream = torch._C._cuda_getCurrentRawStream(device)
    version.run(programs, 1, 1, stream, version.function, version.packed_metadata, None, None, None, *arguments)
