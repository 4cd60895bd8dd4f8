"""Launching the kernel over a list of CUDA tensors, and fetching the digests, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_det.hashing.forks import keep_garbage_in_parent
from lightning_det.hashing.layout import Layout
from lightning_det.hashing.notices import warn_once
from lightning_det.hashing.table import (
    HOST_COPY_AT,
    MAILBOX_AT,
    UPLOADS_ADDRESSES_AT,
    VECTOR_BYTES,
    Launch,
    Table,
    build_table,
)

_kernel_failed = False
# PyTorch does not know that a kernel uses a carrier's pinned memory, and would hand it to another owner if it were
# freed. So a carrier stays here until its launch is known to have ended.
_launched: set["_Carrier"] = set()


def kernel_serves(tensor: Tensor) -> bool:
    """Once the kernel has failed in this process, CUDA tensors are left to the host."""
    return tensor.is_cuda and not _kernel_failed


class _Carrier:
    """A table on the device, and its copy in pinned memory. It serves one launch at a time, on any stream."""

    def __init__(self, table: Table, device: int, addresses: list[int]) -> None:
        keep_garbage_in_parent()
        _launched.difference_update([carrier for carrier in tuple(_launched) if carrier.done.query()])
        with torch.inference_mode(False):
            self._pinned = table.words.pin_memory()
            editable = self._pinned.numpy()
            mailboxes = editable[MAILBOX_AT : MAILBOX_AT + 2 * table.tensors]
            self._mailed_addresses = mailboxes[0::2]
            self.digests = mailboxes[1::2]
            editable[HOST_COPY_AT] = self._pinned.data_ptr()
            self._mailed_addresses[:] = addresses
            self.words = self._pinned.to(device, non_blocking=True)
        self._addresses = addresses
        self._uploads_addresses = bool(editable[UPLOADS_ADDRESSES_AT])
        # Unlike torch.cuda.Event, this one finds the current stream without Python's help.
        self.done: torch.Event = torch.Event("cuda")

    def point_at(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._mailed_addresses[:] = addresses
            self._addresses = addresses
            if self._uploads_addresses:
                self.words.copy_(self._pinned, non_blocking=True)


class Transfer(NamedTuple):
    """Digests on their way into pinned memory."""

    carrier: _Carrier
    idle: list[_Carrier]

    def ready(self) -> bool:
        return self.carrier.done.query()

    def wait(self) -> np.ndarray:
        """Return the digests, and free the carrier for another launch."""
        carrier = self.carrier
        if not carrier.done.query():
            carrier.done.synchronize()
        digests = carrier.digests.copy()
        _launched.discard(carrier)
        self.idle.append(carrier)
        return digests


class CudaReader:
    """Hashes tensors of given layouts on one device."""

    def __init__(self, device: int, layouts: Sequence[Layout], addresses: list[int]) -> None:
        self._device = device
        self._table = build_table(layouts, addresses)
        self._addresses = addresses
        self._alignments = _alignments(addresses)
        self._idle: list[_Carrier] = []

    def read(self, addresses: list[int]) -> Transfer | None:
        """Return None if the tensors need another plan: they have other alignments, or the kernel cannot run."""
        if addresses is not self._addresses:
            if _alignments(addresses) != self._alignments:
                return None
            self._addresses = addresses
        if self._device != torch._C._cuda_getDevice():
            with torch.cuda.device(self._device):
                return self.read(addresses)
        carrier = self._idle.pop() if self._idle else _Carrier(self._table, self._device, addresses)
        carrier.point_at(addresses)
        try:
            has_launched = _try_to_launch(self._device, carrier.words, self._table)
        finally:
            carrier.done.record()
            _launched.add(carrier)
        return Transfer(carrier, self._idle) if has_launched else None


def _alignments(addresses: list[int]) -> list[int]:
    return [address % VECTOR_BYTES for address in addresses]


def _try_to_launch(device: int, words: Tensor, table: Table) -> bool:
    global _kernel_failed
    try:
        _runner()(device, words, table.launches)
    except Exception as error:
        _kernel_failed = True
        warn_once(
            "no CUDA kernel",
            f"The fingerprint's GPU kernel cannot run ({type(error).__name__}: {error}), so tensors are copied to the "
            "host. The digests are the same, but each step waits for the copy. The kernel needs Triton and a C "
            "compiler; Deterministic(every_n_steps=...) makes the copies rarer.",
        )
        return False
    return True


@cache
def _runner() -> Callable[[int, Tensor, list[Launch]], None]:
    if torch.version.hip:
        raise NotImplementedError("it is written for NVIDIA GPUs")
    from lightning_det.hashing.kernel import run_kernel

    return run_kernel
