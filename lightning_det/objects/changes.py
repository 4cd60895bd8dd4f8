"""Stores changed attributes as plain data, and gives them to the same objects in another process.

A value that the objects were built with is stored as a reference, so that it is the same object after a resume.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from lightning_det.objects.baseline import ABSENT, SCALARS, Baseline, Place, Table, assign, owner_of
from lightning_det.objects.in_place import REFILLABLE, is_cell, refilled
from lightning_det.objects.plain import NotPlainError, pack, unpack

LARGEST_BYTES = 64 * 2**20
_LONGEST_INDEXED = 64
_DELETED = ("deleted",)
_CHOSEN = "chosen from"


@dataclass
class Packed:
    values: dict[Place, Any] = field(default_factory=dict)
    failures: dict[Place, NotPlainError] = field(default_factory=dict)

    def of_whole_objects(self, failures: Iterable[Place] | None = None) -> dict[Place, Any]:
        """All of an object's changes or none: a flag without its file handle is worse than neither."""
        incomplete = {owner_of(holder) for holder, _ in (self.failures if failures is None else failures)}
        return {place: value for place, value in self.values.items() if owner_of(place[0]) not in incomplete}


class Changes:
    def __init__(self, built: Baseline, device: torch.device, named: Callable[[], Mapping[str, Any]] = dict) -> None:
        """`named` gives further objects that every process has under these names, such as the parameters."""
        self.built, self._device, self._named = built, device, named
        found: dict[tuple[Any, ...], Any] = {}
        for place, value in built.items():
            if len(items := built.lists.get(place, value if type(value) is tuple else ())) <= _LONGEST_INDEXED:
                found |= {(*place, number): item for number, item in enumerate(items)}
            found[place] = value
        self._as_built = {
            way: value
            for way, value in found.items()
            if type(value) not in (*SCALARS, tuple) and not issubclass(type(value), Iterator)
        }

    def _known(self) -> dict[tuple[Any, ...], Any]:
        return {(name,): value for name, value in self._named().items()} | self._as_built

    def pack(
        self, values: Mapping[Place, Any], frugal: Container[Place] = (), largest_new: int = LARGEST_BYTES
    ) -> Packed:
        """The `frugal` places may hold a buffer of samples, which is not worth the time.

        `largest_new` limits the bytes of a value that has replaced the one that was built.
        """
        packed = Packed()
        references = _References(self._known() if values else {}, self.built, largest_new)
        for place, value in values.items():
            try:
                packed.values[place] = _DELETED if value is ABSENT else references.pack(place, value, place in frugal)
            except NotPlainError as error:
                packed.failures[place] = error
        return packed

    def restore(self, saved: Mapping[Place, Any], tables: Mapping[str, Table]) -> list[Place]:
        """Returns the places that refer to something which this process lacks. Their objects stay as they are."""
        known, lacking = self._known() if saved else {}, []
        for place, packed in saved.items():
            try:
                known[("now", place[0], place[1])] = self._unpack(packed, known, refill=False)
            except LookupError:
                lacking.append(place)
        for (holder, name), packed in Packed(dict(saved)).of_whole_objects(lacking).items():
            if holder in tables:
                value, live = self._unpack(packed, known, refill=True), dict.get(tables[holder], name)
                is_shared = type(live) is torch.Tensor and live.is_cpu and live.is_shared()  # with workers
                known["now", holder, name] = value = refilled(live, value) if is_shared else value
                assign(tables[holder], name, value)
        return lacking

    def _unpack(self, packed: Any, known: Mapping[tuple[Any, ...], Any], *, refill: bool) -> Any:
        def resolve(way: Any, contents: Any, view: Any) -> Any:
            value = unpack(contents, self._device, resolve)
            if view == _CHOSEN:
                return list(map(self.built.lists[way].__getitem__, value.tolist()))
            if way not in known and contents is not None:
                return value
            if view:
                base = known[way] if view[0] else known[way].detach()
                return base.as_strided(*view[1:])
            return refilled(known[way], value) if refill and contents is not None else known[way]

        return ABSENT if isinstance(packed, tuple) and packed[0] == "deleted" else unpack(packed, self._device, resolve)


class _References:
    def __init__(self, known: Mapping[tuple[Any, ...], Any], built: Baseline, largest_new: int) -> None:
        self._built, self._largest_new, self._frugal = built, largest_new, False
        self._ways = {id(value): way for way, value in reversed(list(known.items()))}
        self._storages = {key: way for way, value in reversed(list(known.items())) if (key := _storage_of(value))}

    def pack(self, place: Place, value: Any, frugal: bool) -> Any:
        self._frugal = frugal
        if type(value) in SCALARS:
            return pack(value)
        chosen = self._chosen(place, value)
        if value is self._built.earlier(place):
            contents = pack(value.value) if is_cell(value) else None
            return (
                "reference",
                place,
                chosen or (self._contents(value) if isinstance(value, REFILLABLE) else contents),
                None,
            )
        if chosen:
            return chosen
        packed = pack(value, self._largest_new, self._refer, frugal=self._frugal)
        self._ways.setdefault(id(value), ("now", *place))
        return packed

    def _chosen(self, place: Place, value: Any) -> Any:
        """A list of the objects that it was built with, such as records that have been shuffled, by their numbers."""
        items = self._built.lists.get(place)
        if not (items and type(value) is list and value) or type(value[0]) in SCALARS or len(value) > len(items):
            return None
        numbers = dict(zip(map(id, items), count()))
        if None in (chosen := list(map(numbers.get, map(id, value)))) or type(value[0]) in (list, dict):
            return None
        return "reference", place, pack(torch.tensor(chosen, device="cpu")), _CHOSEN

    def _contents(self, value: Any) -> Any:
        plain = (
            dict(value) if isinstance(value, dict) and type(value) is not dict else value
        )  # a subclass is refilled, and so keeps its type
        return pack(
            plain, LARGEST_BYTES, lambda item: None if item is value else self._refer(item), frugal=self._frugal
        )

    def _refer(self, value: Any) -> Any:
        if way := self._ways.get(id(value)):
            if len(way) == 2 and self._built.differs(way, value):
                del self._ways[id(value)]  # it may hold itself
                try:
                    return "reference", way, self._contents(value), None
                finally:
                    self._ways[id(value)] = way
            return "reference", way, None, None
        if type(value) is torch.Tensor and (way := self._storages.get(_storage_of(value))):
            layout = value.requires_grad, list(value.shape), list(value.stride()), value.storage_offset()
            return "reference", way, None, list(layout)
        return None


def _storage_of(value: Any) -> Any:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or not value.numel():
        return None
    return value.untyped_storage().data_ptr(), value.dtype
