"""Launching the kernel over a list of CUDA tensors, and fetching the digests, without waiting for the device."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_det.fingerprint.definition import CHUNK_BYTES, MASK
from lightning_det.fingerprint.layout import ORDINARY_TYPES, Layout, readable_layout
from lightning_det.fingerprint.notices import warn_once

VECTOR_BYTES = 16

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


class Launch(NamedTuple):
    """One run of the kernel, over the tensors that are read in the same way."""

    unit: int
    divisions: int
    chunks: int
    tensors: int
    first_digest: int
    first_row: int


class Table(NamedTuple):
    """The kernel's input for one device: each digest's starting value, then a row for each tensor."""

    slots: list[int]
    words: Tensor
    launches: list[Launch]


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
                pinned = words[: len(table.slots)].to("cpu", non_blocking=True)
                done = torch.cuda.Event()
                done.record()
            transfers.append(Transfer(table.slots, pinned, done))
        return transfers


def build_table(entries: list[tuple[int, int, Layout]]) -> Table:
    """Lay out tensors, each given as slot, address and layout, in the form that ``kernel.py`` describes."""
    groups = defaultdict(list)
    for slot, address, layout in entries:
        unit, divisions, addressing = _addressing(layout.run, layout.steps, address % VECTOR_BYTES)
        groups[unit, divisions].append((slot, address, layout, addressing))
    slots: list[int] = []
    headers: list[int] = []
    rows: list[int] = []
    launches = []
    for (unit, divisions), group in groups.items():
        first_digest, first_row, chunks = len(slots), len(entries) + len(rows), 0
        for slot, address, layout, addressing in group:
            slots.append(slot)
            headers.append(layout.header)
            rows += (chunks, address, layout.nbytes, *addressing)
            chunks += -(-layout.nbytes // CHUNK_BYTES)
        launches.append(Launch(unit, divisions, chunks, len(group), first_digest, first_row))
    return Table(slots, torch.from_numpy(np.array(headers + rows, dtype=np.uint64)), launches)


@functools.lru_cache(maxsize=4096)
def _addressing(run: int, steps: tuple[tuple[int, int], ...], misalignment: int) -> tuple[int, int, tuple[int, ...]]:
    """Return the bytes to load at a time, the divisions that find a load's address, and the end of the row."""
    alignment = math.gcd(VECTOR_BYTES, misalignment, run, *(stride for _, stride in steps))
    unit = VECTOR_BYTES if alignment == VECTOR_BYTES and not steps else min(alignment, 4)
    dimensions = list(steps) if run == unit and steps else [(run // unit, unit), *steps]
    words = [dimensions[0][1]]
    for (count, stride), (_, outer_stride) in itertools.pairwise(dimensions):
        # Granlund and Montgomery's division by a constant: n // count == (mulhi(n, magic) + n) >> shift.
        shift = (count - 1).bit_length()
        magic = (((1 << shift) - count) << 64) // count + 1
        words += (magic, shift, (outer_stride - count * stride) & MASK)
    # Rounded up, with divisions that add nothing, so that few variants of the kernel are compiled.
    spare = (len(dimensions) - 1) % 2
    return unit, len(dimensions) - 1 + spare, (*words, *(0, 0, 0) * spare)


def run_kernel(words: Tensor, launches: list[Launch]) -> None:
    from lightning_det.fingerprint.kernel import add_chunk_terms

    for unit, divisions, chunks, tensors, first_digest, first_row in launches:
        add_chunk_terms[(chunks,)](words, first_digest, first_row, tensors, unit, divisions, num_warps=1)


def _run_or_give_up(words: Tensor, launches: list[Launch]) -> None:
    global _kernel_failed
    try:
        if torch.version.hip:
            raise NotImplementedError("it is written for NVIDIA GPUs")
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
