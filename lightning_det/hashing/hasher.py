"""Digests of many tensors at once, wherever they are, without waiting for a GPU."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from lightning_det.hashing.cuda import Carrier, CudaReader, kernel_serves
from lightning_det.hashing.definition import combine, pack, unpack
from lightning_det.hashing.host import HostReader, digest_on_host
from lightning_det.hashing.layout import Layout, Likeness, readable_layout
from lightning_det.hashing.nest import leaves
from lightning_det.hashing.notices import warn_once
from lightning_det.hashing.pieces import Pieces

_HOST = -1  # as `Tensor.get_device` has it
_MOST_PLANS = 3  # for one submission: the last one's, a new one, and one without the kernel if that has just failed


def fingerprint(value: object) -> int:
    """Return 64 bits, unsigned, for a tensor, an array or a nest of them.

    The result is the same on every device and in every process. It covers dtypes, shapes and the bytes of the values
    in logical order, whatever the strides, and a nest's structure and names. An object that cannot be seen into
    counts by its type alone, with one warning.
    """
    found = leaves(value, "value")
    for description in found.opaque:
        warn_once(
            description.rpartition(" (")[2],
            f"The fingerprint cannot see into {description}, so a change inside it goes unnoticed. "
            "To have it covered, pass its contents as tensors, arrays or plain Python values.",
        )
    # A plan pays only where it is used again, or saves launches.
    digests: list[Any] = [leaf if type(leaf) is int else digest_on_host(leaf) for leaf in found.values]
    if None in digests:
        left = [leaf if digest is None else digest for leaf, digest in zip(found.values, digests, strict=True)]
        digests = Hasher().submit(left).result()
    return digests[0] if found.names == ["value"] else combine([found.structure, *digests])


class _Late(Protocol):
    """Digests that a device has yet to give."""

    def ready(self) -> bool: ...

    def wait(self) -> list[int] | bytes:
        """Return the digests. It is called only once."""


_Digests = list[int] | bytes | _Late
_ARRIVED = (list, bytes)
_IdleCarriers = defaultdict[int, list[Carrier]]  # by device


class Pending:
    """Digests that may still be on their way from a GPU. It keeps no tensor alive."""

    __slots__ = ("_digests",)

    def __init__(self, digests: _Digests) -> None:
        self._digests = digests

    def ready(self) -> bool:
        """Return whether ``result`` would return at once. Never blocks."""
        return isinstance(self._digests, _ARRIVED) or self._digests.ready()

    def packed(self) -> bytes:
        """Return one little-endian word for each submitted value, waiting if need be."""
        if not isinstance(self._digests, _ARRIVED):
            self._digests = self._digests.wait()
        return pack(self._digests) if isinstance(self._digests, list) else self._digests

    def result(self) -> list[int]:
        """Return one digest for each submitted value, waiting if need be."""
        return unpack(self.packed())


class _Plan(Protocol):
    """How to read lists of one length, whose values are alike in all but their contents and addresses."""

    def read(self, values: Sequence[Any]) -> _Digests | None:
        """Return None for values that need another plan."""


class Hasher:
    """Hashes lists of tensors. Keep one for each list that recurs: it reruns its plan for as long as that holds."""

    def __init__(self) -> None:
        self._plan: _Plan = _Others([])
        self._length = 0
        self._idle: _IdleCarriers = defaultdict(list)

    def __reduce__(self) -> tuple[type["Hasher"], tuple[()]]:
        # A plan holds addresses, which mean nothing to another process.
        return Hasher, ()

    def submit(self, values: Sequence[Tensor | int]) -> Pending:
        """Start hashing the values as they are now. An int is taken to be a finished digest.

        CPU tensors are hashed at once, and CUDA tensors by kernels queued on their device's current stream.
        """
        for _ in range(_MOST_PLANS):
            if len(values) == self._length and (digests := self._plan.read(values)) is not None:
                return Pending(digests)
            self._plan = _plan_for(values, self._idle)
            self._length = len(values)
        raise RuntimeError("Another thread keeps changing tensors that are being fingerprinted.")


def _plan_for(values: Sequence[Any], idle: _IdleCarriers) -> _Plan:
    """Divides a list into the tensors that are read in place on each device, and the others."""
    layouts: list[Any] = list(map(readable_layout, values))
    places = list(map(_place_of, values, layouts))
    distinct = list(dict.fromkeys(places))
    shares: list[tuple[list[bool], _Plan]] = []
    for place in distinct:
        mask = [other == place for other in places]
        members = list(compress(values, mask))
        plan = _Others(members) if place is None else _InPlace(members, list(compress(layouts, mask)), place, idle)
        shares.append((mask, plan))
    if len(shares) == 1:
        return shares[0][1]
    slots_in_order_of_shares = np.argsort(list(map(distinct.index, places)), kind="stable")
    return _Divided(shares, np.argsort(slots_in_order_of_shares))


class _Divided(NamedTuple):
    """Values in several places. A share is a mask that picks the values of one place, and their plan."""

    shares: list[tuple[list[bool], _Plan]]
    # The position of each value's digest among those of all the shares.
    order: np.ndarray

    def read(self, values: Sequence[Any]) -> _Digests | None:
        parts = []
        for mask, plan in self.shares:
            digests = plan.read(list(compress(values, mask)))
            if digests is None:
                return None
            parts.append(Pending(digests))
        return _Merged(parts, self.order)


class _Merged(NamedTuple):
    parts: list[Pending]
    order: np.ndarray

    def ready(self) -> bool:
        return all(map(Pending.ready, self.parts))

    def wait(self) -> bytes:
        packed = b"".join(map(Pending.packed, self.parts))
        return np.frombuffer(packed, np.uint64)[self.order].tobytes()


def _place_of(value: Any, layout: Layout | None) -> int | None:
    """Return the number of the device on which the value can be read in place, if there is one."""
    if layout and (not layout.steps if value.is_cpu else kernel_serves(value)):
        return value.get_device()
    return None


class _InPlace:
    """Ordinary tensors on one device. It holds their layouts and addresses, never the tensors."""

    def __init__(self, tensors: Sequence[Tensor], layouts: list[Layout], device: int, idle: _IdleCarriers) -> None:
        self._likeness = Likeness(tensors)
        self._layouts = layouts
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._reader = (
            HostReader(layouts) if device == _HOST else CudaReader(device, layouts, self._addresses, idle[device])
        )

    def read(self, tensors: Sequence[Any]) -> _Digests | None:
        if not self._likeness.holds_for(tensors):
            return None
        addresses = list(map(Tensor.data_ptr, tensors))
        # Freeing a storage changes its address, so a tensor that has not moved needs no further check.
        if addresses != self._addresses:
            if not all(addresses) or (any(map(Tensor.storage_offset, tensors)) and not self._are_stored(tensors)):
                return None
            self._addresses = addresses
        return self._reader.read(self._addresses)

    def _are_stored(self, tensors: Sequence[Tensor]) -> bool:
        """A freed tensor's address is its offset, so one that is not null proves nothing here."""
        with_offset = compress(zip(tensors, self._layouts, strict=True), map(Tensor.storage_offset, tensors))
        return all(layout.is_stored(tensor) for tensor, layout in with_offset)


class _Others:
    """Finished digests, and tensors that must be taken apart or copied at each submission."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._types = list(map(type, values))
        self._hasher_of_pieces = None if set(self._types) <= {int} else Hasher()

    def read(self, values: Sequence[Any]) -> _Digests | None:
        if list(map(type, values)) != self._types:
            return None
        if not self._hasher_of_pieces:
            return list(values)
        pieces = Pieces(values)
        return _Assembly(pieces, self._hasher_of_pieces.submit(pieces.take_cuda_tensors()))


class _Assembly(NamedTuple):
    """The digests of values that were taken apart, which wait for those of their pieces."""

    pieces: Pieces
    pending: Pending

    def ready(self) -> bool:
        return self.pending.ready()

    def wait(self) -> list[int]:
        return self.pieces.digests(self.pending.result())
