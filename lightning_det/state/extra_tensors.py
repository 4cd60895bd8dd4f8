"""Tensors that the host does not give back: non-persistent buffers, trained ones outside the module, a rank's own."""

from collections.abc import Iterable
from typing import Any

import torch

from lightning_det.ledger.recorder import Sample
from lightning_det.ledger.tensors import Named, State, Tensors, parameters_of
from lightning_det.objects.in_place import is_dense
from lightning_det.state.aliases import shared_buffers
from lightning_det.state.gradients import local

Extra = dict[tuple[str, str], torch.Tensor]


def by_place(state: State) -> dict[tuple[str, str], Any]:
    return {(kind, name): value for kind, named in state.items() for name, value in zip(*named, strict=True)}


class ExtraTensors:
    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        self._at_start = Sample()
        self._shared_at_start: list[list[str]] = []
        self._shapes: dict[str, Any] = {}
        self._buffer_names: tuple[str, ...] = ()
        self._non_persistent_positions: list[int] = []
        self._caches: set[str] = set()
        self._restored: set[tuple[str, str]] = set()

    def take_baseline(self, state: Sample) -> None:
        self._at_start = state
        self._shared_at_start = shared_buffers(self._tensors)
        self._shapes = self._non_persistent_shapes(self._tensors.buffers())

    def _non_persistent_names(self) -> list[str]:
        modules = self._tensors.modules().items()
        return [prefix + name for prefix, module in modules for name in sorted(module._non_persistent_buffers_set)]

    def _non_persistent_shapes(self, buffers: Named) -> dict[str, Any]:
        names, values = buffers
        if names is not self._buffer_names:  # they are named anew only when one is added or replaced
            self._buffer_names = names
            non_persistent = set(self._non_persistent_names())
            self._non_persistent_positions = [number for number, name in enumerate(names) if name in non_persistent]
        return {names[number]: values[number].shape for number in self._non_persistent_positions}

    def caches(self, buffers: Named) -> set[str]:
        """The non-persistent buffers that have changed their size. Like a rotary table, they follow the inputs."""
        self._find_caches(buffers)
        return self._caches

    def _find_caches(self, buffers: Named) -> None:
        self._caches |= {name for name, _ in self._non_persistent_shapes(buffers).items() - self._shapes.items()}

    def _parted(self) -> list[tuple[str, str]]:
        """Buffers that were built as one tensor and no longer are. Loading gives them all the last one's values."""
        shared = shared_buffers(self._tensors) if self._shared_at_start else []
        return [("buffer", name) for group in self._shared_at_start if group not in shared for name in group]

    def live(self) -> dict[tuple[str, str], torch.Tensor]:
        state = by_place(self._tensors.state())
        return {place: value for place, value in state.items() if isinstance(value, torch.Tensor)}

    def places_to_save(self, digests: State, ranks_own: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """A non-persistent buffer that training has not changed is left out, so that a new job's own value wins."""
        now = by_place(digests)
        at_start = by_place(self._at_start.digests())
        non_persistent = [("buffer", name) for name in self._non_persistent_names()]
        unchanged = {place for place in non_persistent if now.get(place) == at_start.get(place)} - self._restored
        return [place for place in (*non_persistent, *ranks_own) if place not in unchanged] + self._parted()

    def outside_places(self) -> list[tuple[str, str]]:
        return [("param", name) for name in self._tensors.outside()[0]]

    def copy(self, places: Iterable[tuple[str, str]], *, waiting: bool = True) -> Extra:
        live = self.live()
        return {
            place: local(live[place]).to("cpu", copy=True, non_blocking=not waiting)
            for place in places
            if place in live
        }

    def copy_within(self, room: int) -> Extra:
        """All buffers and then all parameters, as far as they fit. It does not wait for the device."""
        places: list[tuple[str, str]] = []
        live = self.live() if room else {}
        for kind in ("buffer", "param"):
            sizes = {place: item.numel() * item.element_size() for place, item in live.items() if place[0] == kind}
            if (room := room - sum(sizes.values())) >= 0:
                places += sizes
        return self.copy(places, waiting=False)

    def load_state_dict(self, saved: Extra) -> None:
        live = self.live()
        modules = self._tensors.modules()
        device = self._device
        for (kind, name), value in saved.items():
            target = local(live[kind, name]) if (kind, name) in live else None
            prefix = name[: name.rfind(".") + 1]
            attribute = name[name.rfind(".") + 1 :]
            if target is not None and (target.shape, target.dtype) == (value.shape, value.dtype) and is_dense(target):
                target.copy_(value)
            elif kind == "buffer" and prefix in modules:
                if attribute not in modules[prefix]._buffers:
                    modules[prefix]._non_persistent_buffers_set.add(attribute)
                modules[prefix]._buffers[attribute] = value.to(device if target is None else target.device, copy=True)
        self._restored.update(saved)
        self._find_caches(self._tensors.buffers())


def undo_optimizer_casts(optimizers: list[Any], stored: list[dict[str, Any]]) -> None:
    """Loading casts an optimizer's state to its parameter's dtype, which rounds float32 state beside bf16 weights."""
    for optimizer, states in zip(optimizers, stored, strict=False):
        for number, parameter in enumerate(parameters_of(optimizer)):
            live = optimizer.state.get(parameter) or {}
            for key, value in (states.get("state", {}).get(number) or {}).items():
                if type(value) is type(live.get(key)) is torch.Tensor and value.dtype != live[key].dtype:
                    live[key] = value.to(live[key].device, copy=True)
