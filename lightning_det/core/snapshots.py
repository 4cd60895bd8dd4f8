"""One rank's state at one point, beyond what the host saves: taken from the components, and given back."""

from collections.abc import Collection
from typing import Any

from lightning_det.core.phases import Phases, Point
from lightning_det.state.stateful import Stateful

Snapshot = dict[str, Any]


class Components:
    """In the order of restoring. Checkpoints store the names."""

    def __init__(self, phases: Phases) -> None:
        self._phases = phases
        self._components: dict[str, Stateful] = {}
        self.set_aside_by_validation: list[str] = []
        self.never_rewound: list[str] = []

    def add(self, name: str, component: Stateful, *, set_aside: bool = False, rewound: bool = True) -> None:
        """Validation replaces what is `set_aside` for its duration. What is not `rewound` is always as at the save."""
        self._components[name] = component
        self.set_aside_by_validation += [name] * set_aside
        self.never_rewound += [name] * (not rewound)

    @property
    def names(self) -> list[str]:
        return list(self._components)

    def take(self, point: Point, names: Collection[str] | None = None) -> Snapshot:
        with self._phases.capturing(point):
            return {
                name: self._components[name].state_dict() for name in (self._components if names is None else names)
            }

    def restore(self, saved: Snapshot) -> None:
        """A component that is newer than the checkpoint stays as it was built."""
        for name, component in self._components.items():
            if name in saved:
                component.load_state_dict(saved[name])
