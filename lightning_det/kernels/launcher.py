"""Launches of Triton kernels that cost the host little."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

_REMEMBERED_CALLS = 1024
# Whether a product and a sum are rounded once. Triton's default depends on its release and on a variable.
PINNED = {"enable_fp_fusion": True}

Tensors = tuple[Tensor | None, ...]


class _Version(NamedTuple):
    """A kernel that is compiled and loaded on one device."""

    run: Callable[..., None]
    device: int
    # What `run` takes between the stream and the kernel's own arguments.
    head: tuple[Any, ...]
    # Triton's own object, which owns the loaded code.
    compiled: Any

    def launch(self, programs: int, addresses: list[int | None], others: tuple[Any, ...]) -> None:
        self.run(programs, 1, 1, torch._C._cuda_getCurrentRawStream(self.device), *self.head, *addresses, *others)


class Launcher:
    """Launches a Triton kernel whose tensors precede its other arguments.

    Triton inspects every argument at each launch to find the compiled version, which takes longer than a small kernel
    runs. This remembers the version for calls that it has seen, whatever their ``do_not_specialize`` sizes.
    """

    def __init__(self, kernel: Any, **options: object) -> None:
        self._kernel = kernel
        self._options = PINNED | options
        self._specialized = [not parameter.do_not_specialize for parameter in kernel.params]
        self._versions: dict[tuple[object, ...], _Version] = {}

    def __call__(self, programs: int, warps: int, tensors: Tensors, others: tuple[float, ...]) -> None:
        device = torch._C._cuda_getDevice()
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Of a tensor, Triton compiles in the dtype and whether it is aligned to 16 bytes.
        dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        # Even a size that is not compiled in decides the width of its integer.
        numbers = tuple(compress(others, self._specialized[len(tensors) :])) if max(others) < 1 << 31 else others
        call = (device, warps, numbers, *dtypes, *[address and address % 16 for address in addresses])
        if (version := self._versions.get(call)) is not None:
            version.launch(programs, addresses, others)
            return
        if len(self._versions) >= _REMEMBERED_CALLS:
            self._versions.clear()
        compiled = self._kernel[(programs,)](*tensors, *others, num_warps=warps, **self._options)
        self._versions[call] = _version_of(compiled)


class PreparedLaunch:
    """Launches of one compiled version of a kernel, whose tensors precede its other arguments.

    Its owner keeps the same all that Triton compiles in: the device, the dtypes, the alignments and the constants.
    """

    def __init__(self, kernel: Any, **options: object) -> None:
        self._kernel = kernel
        self._options = PINNED | options
        self._version: _Version | None = None

    def __call__(self, programs: int, tensors: Tensors, *others: Any) -> None:
        if self._version is None:
            self._version = _version_of(self._kernel[(programs,)](*tensors, *others, **self._options))
            return
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        self._version.launch(programs, addresses, others)


def _version_of(compiled: Any) -> _Version:
    """As ``torch.compile`` launches: without the hooks of Triton's profiler."""
    head = compiled.function, compiled.packed_metadata, None, None, None
    return _Version(compiled.run, torch._C._cuda_getDevice(), head, compiled)
