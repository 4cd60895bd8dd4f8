"""Launching the kernel over a list of CUDA tensors, and fetching the digests, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from lightning_det.hashing.forks import keep_garbage_in_parent
from lightning_det.hashing.layout import Layout
from lightning_det.hashing.notices import warn_once
from lightning_det.hashing.table import HOST_COPY_AT, MAILBOX_AT, VECTOR_BYTES, Launch, Table, build_table

_kernel_failed = False
# PyTorch does not know that a kernel uses a carrier's pinned memory, and would hand it to another owner if it were
# freed. So a carrier stays here until its launch is known to have ended.
_launched: set["Carrier"] = set()


def kernel_serves(tensor: Tensor) -> bool:
    """Once the kernel has failed in this process, CUDA tensors are left to the host."""
    return tensor.is_cuda and not _kernel_failed


class Carrier:
    """Room for a table on the device and in pinned memory. It serves one submission at a time, on any stream."""

    def __init__(self, room: int, device: int) -> None:
        keep_garbage_in_parent()
        _launched.difference_update([carrier for carrier in tuple(_launched) if carrier.done.query()])
        with torch.inference_mode(False):
            self._pinned = torch.empty(room, dtype=torch.uint64, device="cpu", pin_memory=True)
            self._words = torch.empty(room, dtype=torch.uint64, device=device)
        self.room = room
        self._device = device
        self._editable = self._pinned.numpy()
        self._table: Table | None = None
        self._addresses: list[int] = []
        # Unlike torch.cuda.Event, this one finds the current stream without Python's help.
        self.done: torch.Event = torch.Event("cuda")

    def launch(self, table: Table, addresses: list[int]) -> bool:
        """Return whether the kernel could run."""
        try:
            if table is not self._table:
                self._load(table, addresses)
            elif addresses != self._addresses:
                self._point_at(addresses, uploads=table.uploads_addresses)
            for launch in self._launches:
                launch()
        except Exception as error:
            _give_up_kernel(error)
            return False
        finally:
            self.done.record()
            _launched.add(self)
        return True

    def _load(self, table: Table, addresses: list[int]) -> None:
        self._editable[: len(table.words)] = table.words
        self._editable[HOST_COPY_AT] = self._pinned.data_ptr()
        mailboxes = self._editable[MAILBOX_AT : MAILBOX_AT + 2 * table.tensors]
        self._mailed_addresses = mailboxes[0::2]
        self.digests = mailboxes[1::2]
        self._point_at(addresses, uploads=True)
        self._launches = [_preparer()(self._device, self._words, launch) for launch in table.launches]
        self._table = table

    def _point_at(self, addresses: list[int], *, uploads: bool) -> None:
        self._mailed_addresses[:] = addresses
        self._addresses = addresses
        if uploads:
            self._words.copy_(self._pinned, non_blocking=True)


class Transfer:
    """Digests on their way into pinned memory."""

    __slots__ = ("_carrier", "_idle")

    def __init__(self, carrier: Carrier, idle: list[Carrier]) -> None:
        self._carrier = carrier
        self._idle = idle

    def ready(self) -> bool:
        return self._carrier.done.query()

    def wait(self) -> bytes:
        """Return the digests, and free the carrier for another launch."""
        carrier = self._carrier
        if not carrier.done.query():
            carrier.done.synchronize()
        digests = carrier.digests.tobytes()
        _launched.discard(carrier)
        self._idle.append(carrier)
        return digests


class CudaReader:
    """Hashes tensors of given layouts on one device."""

    def __init__(self, device: int, layouts: Sequence[Layout], addresses: list[int], idle: list[Carrier]) -> None:
        """`idle` outlasts this reader, so that a batch of another shape in each step allocates nothing."""
        self._device = device
        self._table = build_table(layouts, addresses)
        self._addresses = addresses
        self._alignments = _alignments(addresses)
        self._idle = idle

    def read(self, addresses: list[int]) -> Transfer | None:
        """Return None if the tensors need another plan: they have other alignments, or the kernel cannot run."""
        if addresses is not self._addresses:
            if _alignments(addresses) != self._alignments:
                return None
            self._addresses = addresses
        if self._device != torch._C._cuda_getDevice():
            with torch.cuda.device(self._device):
                return self.read(addresses)
        room = len(self._table.words)
        carrier = self._idle.pop() if self._idle else None
        if carrier is None or carrier.room < room:
            carrier = Carrier(room, self._device)
        return Transfer(carrier, self._idle) if carrier.launch(self._table, addresses) else None


def _alignments(addresses: list[int]) -> list[int]:
    return [address % VECTOR_BYTES for address in addresses]


def _give_up_kernel(error: Exception) -> None:
    global _kernel_failed
    _kernel_failed = True
    warn_once(
        "no CUDA kernel",
        f"The fingerprint's GPU kernel cannot run ({type(error).__name__}: {error}), so tensors are copied to the "
        "host. The digests are the same, but each step waits for the copy. The kernel needs Triton and a C "
        "compiler; Deterministic(every_n_steps=...) makes the copies rarer.",
    )


@cache
def _preparer() -> Callable[[int, Tensor, Launch], Callable[[], None]]:
    if torch.version.hip:
        raise NotImplementedError("it is written for NVIDIA GPUs")
    from lightning_det.hashing.kernel import prepare

    return prepare
