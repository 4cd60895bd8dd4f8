"""A list of unusual tensors, reduced to digests and to ordinary tensors on a GPU, and put together again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_det.hashing.cuda import kernel_serves
from lightning_det.hashing.definition import combine, digest_text
from lightning_det.hashing.host import digest_on_host
from lightning_det.hashing.layout import ORDINARY_TYPES, readable_layout
from lightning_det.hashing.notices import warn_once
from lightning_det.hashing.parts import Parts, take_apart

# Ends the taking apart of tensor subclasses that hold each other.
_MAX_WRAPPING = 8


class Pieces:
    """Each value has a slot. The parts of those that had to be taken apart have the slots after them."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._count = len(values)
        self._slots = list(values)
        self._on_cuda: list[int] = []
        self._wholes: list[tuple[int, slice]] = []  # A whole comes after its parts.
        for slot in range(len(values)):
            self._settle(slot, 0)

    def take_cuda_tensors(self) -> list[Tensor]:
        """Return the pieces that the kernel has to read, and keep none of them alive."""
        tensors = [self._slots[slot] for slot in self._on_cuda]
        for slot in self._on_cuda:
            self._slots[slot] = None
        return tensors

    def digests(self, of_cuda_tensors: list[int]) -> list[int]:
        slots = self._slots
        for slot, digest in zip(self._on_cuda, of_cuda_tensors, strict=True):
            slots[slot] = digest
        for slot, parts in self._wholes:
            slots[slot] = combine(slots[parts])
        return slots[: self._count]

    def _settle(self, slot: int, depth: int) -> None:
        value = self._slots[slot]
        if isinstance(value, int):
            return
        digest = digest_on_host(value)
        if digest is not None:
            self._slots[slot] = digest
            return
        if readable_layout(value) and kernel_serves(value):
            self._on_cuda.append(slot)
            return
        parts = _parts(value, depth)
        if not isinstance(parts, list):
            self._slots[slot] = parts
            self._settle(slot, depth + 1)
            return
        start = len(self._slots)
        self._slots[slot] = None
        self._slots += parts
        for part in range(start, start + len(parts)):
            self._settle(part, depth + 1)
        self._wholes.append((slot, slice(start, start + len(parts))))


def _parts(tensor: Tensor, depth: int) -> Parts:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Hasher takes tensors and digests, not {type(tensor).__name__}. Pass leaves(...).values.")
    kind = type(tensor).__name__
    try:
        if depth > _MAX_WRAPPING:
            raise TypeError("it contains itself")
        parts = take_apart(tensor)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warn_once(
            f"unreadable {kind}",
            f"The fingerprint cannot read a {kind} ({error}), so a change in its values goes unnoticed. "
            "To have it covered, use an ordinary tensor, or give the subclass a __tensor_flatten__ method.",
        )
        return digest_text(f"opaque {kind}")
    if type(tensor) in ORDINARY_TYPES and (device := tensor.device.type) not in ("cpu", "cuda", "meta"):
        warn_once(
            f"no kernel for {device}",
            f"There is no fingerprint kernel for {device} devices, so tensors are copied to the host. The digests are "
            "the same, but each step waits for the copy. Deterministic(every_n_steps=...) makes that rarer.",
        )
    return parts
