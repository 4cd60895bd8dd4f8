"""`track` for a loop, where it may also name a variable that the script assigns anew, such as a prefetched batch."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from lightning_det.core.host import Host
from lightning_det.data.streams.own_state import has_state
from lightning_det.loop.frames import assign, own_variables
from lightning_det.objects.nodes import digest_of, form_of
from lightning_det.objects.plain import unpack
from lightning_det.state.user.tracked import Tracked


class TrackedVariables:
    """The variables that `track` names. As a component, it saves which of them the script has changed in place."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._frame: FrameType | None = None
        self._at_start: dict[str, tuple[Any, int]] = {}  # each value with its digest
        self._changed_in_place: list[str] = []

    def follow(self, frame: FrameType) -> None:
        variables = _visible_in(frame)
        found = {name: (variables[name], digest_of(variables[name])) for name in self._names if name in variables}
        self._at_start = {name: self._at_start.get(name, start) for name, start in found.items()}
        self._frame = frame if found else None

    def values(self) -> dict[str, Any]:
        variables = _visible_in(self._frame) if self._frame else {}
        return {name: variables[name] for name in self._at_start if name in variables}

    def is_restored_in_place(self, name: str) -> bool:
        """Any other value may be a view of the data, such as a batch, and must not be overwritten."""
        return name in self._changed_in_place or name not in self._at_start

    def assign(self, name: str, value: Any) -> None:
        """An equal value stays, since other objects may share it."""
        assert self._frame
        if digest_of(value) != digest_of(self.values()[name]):
            assign(self._frame, name, value)

    def state_dict(self) -> list[str]:
        names = []
        for name, value in self.values().items():
            first, digest = self._at_start[name]
            if value is first and (form_of(value) == "object" or digest_of(value) != digest):
                names.append(name)
        return names

    def load_state_dict(self, state: list[str]) -> None:
        self._changed_in_place = state

    def close(self) -> None:
        self._frame = None
        self._at_start = {}


def _visible_in(frame: FrameType) -> ChainMap[str, Any]:
    return ChainMap(own_variables(frame), frame.f_globals)


class TrackedInLoop(Tracked):
    def __init__(self, host: Host, paths: Sequence[str], variables: TrackedVariables, warn: Callable[[str], None]):
        super().__init__(host.roots, paths, host.device, warn)
        self._variables = variables

    def _restore(self, holder: Any, key: Any, live: Any, packed: Any) -> None:
        if holder is not None or has_state(type(live)) or self._variables.is_restored_in_place(key):
            super()._restore(holder, key, live, packed)
        else:
            self._variables.assign(key, unpack(packed, self._device))
