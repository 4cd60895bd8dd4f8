"""Launching the kernel over a list of CUDA tensors, and fetching the digests, without waiting for the device."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_det.fingerprint.layout import ORDINARY_TYPES, Layout, readable_layout
from lightning_det.fingerprint.notices import warn_once
from lightning_det.fingerprint.table import SUMS_AT, Launch, Table, build_table

# All that a table depends on. The address comes first, as it changes most often, and a freed storage changes it too.
_PROPERTIES: tuple[Any, ...] = (
    Tensor.data_ptr,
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
        found: defaultdict[int, list[tuple[int, int, Layout]]] = defaultdict(list)
        self.other_slots: list[int] = []
        self._slots: list[int] = []
        self._complex_slots: list[int] = []
        for slot, value in enumerate(values):
            on_cuda = type(value) in ORDINARY_TYPES and value.is_cuda and not _kernel_failed
            if on_cuda and (layout := readable_layout(value)):
                found[value.get_device()].append((slot, value.data_ptr(), layout))
                self._slots.append(slot)
                if layout.is_complex:
                    self._complex_slots.append(slot)
            else:
                self.other_slots.append(slot)
        self._tables: dict[int, Table] = {}
        if found:
            tensors = [values[slot] for slot in self._slots]
            self._types = list(map(type, values))
            self._properties = [list(map(read, tensors)) for read in _PROPERTIES]
            for device, entries in found.items():
                table = build_table(entries)
                with torch.cuda.device(device):
                    self._tables[device] = table._replace(words=table.words.pin_memory())

    def fits(self, values: Sequence[Any]) -> bool:
        if not self._tables or list(map(type, values)) != self._types:
            return False
        tensors = [values[slot] for slot in self._slots] if self.other_slots else values
        try:
            for read, known in zip(_PROPERTIES, self._properties, strict=True):
                if list(map(read, tensors)) != known:
                    return False
        except RuntimeError:
            return False  # A sparse or nested tensor has taken a slot.
        return not any(values[slot].is_conj() for slot in self._complex_slots)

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
