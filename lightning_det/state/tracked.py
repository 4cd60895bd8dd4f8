"""The attributes that the user has named in `track`."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from lightning_det.objects.in_place import refilled
from lightning_det.objects.plain import NotPlainError, pack, unpack

_MISSING = (AttributeError, LookupError)


class Tracked:
    """A path's parts are attributes, or else a dict's keys or a list's indices."""

    def __init__(self, model: object, paths: Sequence[str], device: torch.device, warn: Callable[[str], None]) -> None:
        self._model, self.paths, self._device, self._warn = model, paths, device, warn

    def _at(self, parts: list[str]) -> Any:
        return reduce(_child, parts, self._model)

    def check(self) -> None:
        """Called before the first batch, when the hooks that may create an attribute have run."""
        for path in self.paths:
            try:
                pack(self._at(path.split(".")))
            except _MISSING as error:
                raise ValueError(
                    f"track names {path!r}, which the module does not have ({error}). Give the path from the module, "
                    "without 'self.', and set the attribute in __init__, setup or on_train_start."
                ) from None
            except NotPlainError as error:
                raise ValueError(
                    f"track names {path!r}, which cannot go into a checkpoint as {error}. Track the numbers, tensors "
                    "or containers within it, or save it in on_save_checkpoint."
                ) from None

    def values(self) -> dict[str, Any]:
        found = {}
        for path in self.paths:
            with suppress(*_MISSING):
                found[path] = self._at(path.split("."))
        return found

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for path, value in self.values().items():
            try:
                saved[path] = pack(value)
            except NotPlainError as error:
                self._warn(
                    f"the tracked {path!r} can no longer go into a checkpoint as {error}, so a resume will lack it. "
                    "Keep only numbers, tensors and containers in it."
                )
        return saved

    def load_state_dict(self, state: dict[str, Any]) -> None:
        live = self.values()
        for path in filter(state.__contains__, self.paths):
            value = refilled(live.get(path), unpack(state[path], self._device))
            if path not in live or value is not live[path]:
                *way, name = path.split(".")
                try:
                    _assign(self._at(way), name, value)
                except (*_MISSING, TypeError) as error:
                    raise ValueError(
                        f"track names {path!r}, which cannot be set on this resume ({error}). Create its holder in "
                        "__init__, setup or on_train_start, and name no read-only property."
                    ) from None


def _child(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping) and name in holder:
        return holder[name]
    return holder[int(name)] if isinstance(holder, Sequence) and name.isdecimal() else getattr(holder, name)


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, MutableMapping) and (name in holder or not hasattr(holder, name)):
        holder[name] = value
    elif isinstance(holder, list) and name.isdecimal():
        holder[int(name)] = value
    else:
        setattr(holder, name, value)
