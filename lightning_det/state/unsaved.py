"""Finds the model's scalar attributes that training changes and no checkpoint holds. It only ever advises."""

import inspect
import json
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torchmetrics import Metric

from lightning_det.objects.owners import owner_of

_SCALARS = (bool, int, float, np.bool_, np.number)
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")
_SAVING_METHODS = ("on_save_checkpoint", "on_load_checkpoint", "get_extra_state", "set_extra_state", "state_dict")
_MOST_STORED_VALUES = 2000


class UnsavedScalars:
    """A checkpoint holds their names, so that a resume which differs can offer them."""

    def __init__(self, model: nn.Module, tracked: Sequence[str], is_saved: Callable[[str, str], bool]) -> None:
        """`is_saved` takes a submodule's name and an attribute's."""
        self._model, self._tracked, self._is_saved = model, tracked, is_saved
        self._at_start: dict[tuple[str, str], Any] | None = None
        self._stored_by_user: set[str] = set()
        self._lazy: set[str] = set()  # they learn their sizes in the first step
        self._lost: list[str] = []
        self._has_warned = False

    def note_start(self) -> None:
        self._lazy = {name for name, module in self._model.named_modules() if isinstance(module, LazyModuleMixin)}
        self._at_start = {place: _mark(value) for place, _, value in self._scalars()}

    def _scalars(self) -> Iterator[tuple[tuple[str, str], nn.Module, Any]]:
        for holder, module in self._model.named_modules():
            for name, value in () if holder in self._lazy or isinstance(module, Metric) else list(vars(module).items()):
                is_scalar = issubclass(type(value), _SCALARS) or (type(value) is torch.Tensor and value.ndim == 0)
                if is_scalar and name != "training" and not _is_flag_of_a_library(module, name, value):
                    yield (holder, name), module, value

    def _changed(self) -> dict[str, Any]:
        if (at_start := self._at_start) is None:
            return {}
        changed = {}
        for (holder, name), module, value in self._scalars():
            if at_start.get((holder, name)) == _mark(value) or self._is_saved(holder, name):
                continue
            is_default = (holder, name) not in at_start and _mark(getattr(type(module), name, None)) == _mark(value)
            kinds: list[type] = [type(module), type(self._model)]
            if not is_default and not any(name in _named_in_saving(kind) for kind in kinds):
                changed[f"{holder}.{name}".removeprefix(".")] = value
        held = self._stored_by_user.union(self._tracked)
        return {path: value for path, value in changed.items() if path not in held}

    def suspects(self) -> list[str]:
        return [path for path in dict.fromkeys([*self._lost, *self._changed()]) if path not in self._tracked]

    def warning(self, stored_by_user: Any) -> str | None:
        """Given once. `stored_by_user` is what the user's own code has put into the checkpoint."""
        if self._has_warned or not (changed := self._changed()):
            return None
        keys, marks = _contents(stored_by_user)
        self._stored_by_user |= {
            path for path, value in changed.items() if path.rpartition(".")[2] in keys or _mark(value) in marks
        }
        if not (paths := [path for path in changed if path not in self._stored_by_user]):
            return None
        self._has_warned = True
        return (
            f"training has changed {', '.join(f'self.{path}' for path in paths)}, which no checkpoint holds. If "
            "training depends on that, a resume will differ. To have it saved, pass "
            f"{track_line(self._tracked, paths)}."
        )

    def state_dict(self) -> list[str]:
        return list(self._changed())

    def load_state_dict(self, state: list[str]) -> None:
        self._lost = state


def track_line(tracked: Sequence[str], more: Sequence[str]) -> str:
    return f"Deterministic(track={json.dumps([*tracked, *more])})"


def _is_flag_of_a_library(module: nn.Module, name: str, value: Any) -> bool:
    """Such a flag notes what this process has set up, such as hooks. Restoring it would skip that."""
    if not (name.startswith("_") and type(value) is bool):
        return False
    home = type(module).__module__
    return owner_of(home, getattr(sys.modules.get(home), "__file__", None) or "") == "library"


def _mark(value: Any) -> Any:
    """Equal where a scalar is unchanged. Reading a tensor's value would wait for its device."""
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if not issubclass(type(value), _SCALARS):
        return None
    return (value if value == value else "nan",)


@cache
def _named_in_saving(kind: type) -> frozenset[str]:
    owners = (owner for owner in kind.__mro__ if str(owner.__module__).partition(".")[0] not in _FRAMEWORKS)
    methods = (vars(owner).get(name) for owner in owners for name in _SAVING_METHODS)
    return frozenset(name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names)


def _contents(stored: Any) -> tuple[set[Any], set[Any]]:
    """The keys and the scalars nearest to the top."""
    keys, marks, queue, room = set[Any](), set[Any](), deque([stored]), _MOST_STORED_VALUES
    while queue and (room := room - 1):
        value = queue.popleft()
        if isinstance(value, dict | list | tuple) and len(value) < _MOST_STORED_VALUES:
            keys.update(value if isinstance(value, dict) else ())
            queue.extend(value.values() if isinstance(value, dict) else value)
        else:
            marks.add(_mark(value))
    return keys, marks
