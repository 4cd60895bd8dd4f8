"""Launching the kernel over a list of CUDA tensors, and fetching the digests, without waiting for the device."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_det.fingerprint.forks import keep_garbage_in_parent
from lightning_det.fingerprint.layout import ORDINARY_TYPES, Layout, readable_layout
from lightning_det.fingerprint.notices import warn_once
from lightning_det.fingerprint.table import SUMS_AT, VECTOR_BYTES, Launch, Table, build_table

# What a table depends on, besides addresses. Each is mapped over the whole list, which keeps the loop out of Python.
_PROPERTIES: tuple[Any, ...] = (
    attrgetter("dtype"),
    attrgetter("shape"),
    Tensor.stride,
    Tensor.get_device,
    Tensor.is_neg,
)

_kernel_failed = False


class KernelUnavailableError(Exception):
    """The kernel cannot run in this process. From now on, plans leave CUDA tensors to the host."""


class Transfer(NamedTuple):
    """Digests on their way into pinned memory."""

    slots: list[int]
    pinned: Tensor
    done: torch.cuda.Event

    def ready(self) -> bool:
        return self.done.query()

    def wait(self) -> list[int]:
        if not self.done.query():
            self.done.synchronize()
        return self.pinned.tolist()


def kernel_reads(tensor: Tensor) -> bool:
    return not _kernel_failed and readable_layout(tensor) is not None and tensor.is_cuda


class Plan:
    """How to hash those of a list's values that the kernel reads in place. It holds addresses, never tensors."""

    def __init__(self, values: Sequence[Any]):
        self.other_slots: list[int] = []
        self._layouts: dict[int, Layout] = {}
        self._tables: dict[int, Table] = {}
        for slot, value in enumerate(values):
            on_cuda = type(value) in ORDINARY_TYPES and value.is_cuda and not _kernel_failed
            if on_cuda and (layout := readable_layout(value)):
                self._layouts[slot] = layout
            else:
                self.other_slots.append(slot)
        if not self._layouts:
            return
        tensors = [values[slot] for slot in self._layouts]
        self._types = list(map(type, values))
        self._properties = [list(map(read, tensors)) for read in _PROPERTIES]
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._complex_slots = [slot for slot, layout in self._layouts.items() if layout.is_complex]
        entries = defaultdict(list)
        for (slot, layout), address in zip(self._layouts.items(), self._addresses, strict=True):
            entries[values[slot].get_device()].append((slot, address, layout))
        for device in entries:
            self._keep(device, build_table(entries[device]))

    def adopt(self, values: Sequence[Any]) -> bool:
        """Make this the plan for the values, if they differ from the last ones in contents and addresses alone."""
        if not self._tables or list(map(type, values)) != self._types:
            return False
        tensors = [values[slot] for slot in self._layouts] if self.other_slots else values
        try:
            for read, known in zip(_PROPERTIES, self._properties, strict=True):
                if list(map(read, tensors)) != known:
                    return False
            addresses = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:
            return False  # A sparse or nested tensor has taken a slot.
        if any(values[slot].is_conj() for slot in self._complex_slots):
            return False
        # Freeing a storage changes its address, so a tensor that has not moved needs no further check.
        return addresses == self._addresses or self._follow(tensors, addresses)

    def _follow(self, tensors: Sequence[Tensor], addresses: list[int]) -> bool:
        for tensor, layout, old, new in zip(tensors, self._layouts.values(), self._addresses, addresses, strict=True):
            if new != old and (not new or (new - old) % VECTOR_BYTES):
                return False
            # A freed tensor's address is its offset.
            if new != old and tensor.storage_offset() and not layout.is_stored(tensor):
                return False
        address_of = dict(zip(self._layouts, addresses, strict=True))
        for device, table in self._tables.items():
            self._keep(device, table.with_addresses([address_of[slot] for slot in table.slots]))
        self._addresses = addresses
        return True

    def _keep(self, device: int, table: Table) -> None:
        keep_garbage_in_parent()
        # Always new memory: the upload of the last table may still be queued.
        with torch.cuda.device(device):
            self._tables[device] = table._replace(words=table.words.pin_memory())

    def launch(self) -> list[Transfer]:
        transfers = []
        for device, table in self._tables.items():
            with torch.cuda.device(device):
                # A fresh copy resets the sums, and shares nothing with launches in flight on any stream.
                words = table.words.to(device, non_blocking=True)
                _run_or_give_up(words, table.launches)
                pinned = words[SUMS_AT : SUMS_AT + len(table.slots)].to("cpu", non_blocking=True)
                done = torch.cuda.Event()
                done.record()
            transfers.append(Transfer(table.slots, pinned, done))
        return transfers


def _run_or_give_up(words: Tensor, launches: list[Launch]) -> None:
    global _kernel_failed
    try:
        if torch.version.hip:
            raise NotImplementedError("it is written for NVIDIA GPUs")
        from lightning_det.fingerprint.kernel import run_kernel

        run_kernel(words, launches)
    except Exception as error:
        _kernel_failed = True
        warn_once(
            "no CUDA kernel",
            f"The fingerprint's GPU kernel cannot run ({type(error).__name__}: {error}), so tensors are copied to the "
            "host. The digests are the same, but each step waits for the copy. The kernel needs Triton and a C "
            "compiler; Deterministic(every_n_steps=...) makes the copies rarer.",
        )
        raise KernelUnavailableError from error
