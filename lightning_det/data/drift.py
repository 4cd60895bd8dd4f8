"""What samplers and streams carry from one epoch to the next, such as a counter or a list shuffled in place."""

from contextlib import suppress
from typing import Any

import torch

from lightning_det.fingerprint import fingerprint
from lightning_det.objects.plain import NotPlainError, pack, unpack
from lightning_det.objects.search import attributes_of, is_private_generator

_LARGEST_BYTES = 64 * 2**20


class Drift:
    """The attributes of some objects that no longer have the value they were built with."""

    def __init__(self, holders: dict[str, Any], data: Any) -> None:
        self._holders = holders
        self._data = data
        self._as_built = {place: fingerprint(value) for place, value in self._attributes().items()}

    def _attributes(self) -> dict[tuple[str, str], Any]:
        packed = {}
        for holder_name, holder in self._holders.items():
            for name, value in attributes_of(holder).items():
                if value is not self._data and not is_private_generator(value):
                    with suppress(NotPlainError):
                        packed[holder_name, name] = pack(value, _LARGEST_BYTES)
        return packed

    def capture(self) -> dict[tuple[str, str], Any]:
        attributes = self._attributes().items()
        return {place: value for place, value in attributes if fingerprint(value) != self._as_built.get(place)}

    def restore(self, attributes: dict[tuple[str, str], Any], device: torch.device) -> None:
        for (holder_name, name), value in attributes.items():
            if holder_name in self._holders:
                attributes_of(self._holders[holder_name])[name] = unpack(value, device)
