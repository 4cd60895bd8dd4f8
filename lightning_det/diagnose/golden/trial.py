"""What one run of the script computed in its first steps. It holds far more than a golden file keeps."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from lightning_det.diagnose.golden.sketch import Sketch, combined
from lightning_det.hashing import combine

# The phases of a step, in the order in which they are compared. `weights` are those that the run starts with.
PHASES = ("data", "forward", "weights", "loss", "draws", "backward", "settings", "optimizer", "buffers")
# The phases that are recorded for each module or tensor.
NAMED_PHASES = ("forward", "backward", "optimizer", "buffers")
# After so many steps, a named place keeps only its digest.
DETAILED_STEPS = 20


@dataclass
class Step:
    number: int
    # Digests of what no rounding changes: the whole numbers among the `data`, and the generators after the `draws`.
    exact: dict[str, int] = field(default_factory=dict)
    settings: dict[str, list[float]] = field(default_factory=dict)
    # All tensors of a phase together, which renaming or regrouping the modules leaves as they are.
    totals: dict[str, Sketch] = field(default_factory=dict)
    # By phase and name, in the order of execution.
    places: dict[str, dict[str, Sketch]] = field(default_factory=dict)

    def at(self, phase: str, name: str) -> Sketch | None:
        return self.places.get(phase, {}).get(name)

    def as_note(self) -> dict[str, Any]:
        """Plain data. `dataclasses.asdict` would take longer than the sketches did."""
        places = {phase: _plain(named) for phase, named in self.places.items()}
        return vars(self) | {"totals": _plain(self.totals), "places": places}


def _plain(table: dict[str, Sketch]) -> dict[str, dict[str, Any]]:
    return {name: vars(sketch) for name, sketch in table.items()}


@dataclass
class Trial:
    steps: list[Step]
    environment: dict[str, Any]
    epsilon: float  # of the coarsest type that the modules computed in
    # For each step, the class and the line of code of each module that was called.
    sources: list[dict[str, list[str | None]]]

    @classmethod
    def of_ranks(cls, notes: list[dict[str, Any]]) -> "Trial":
        by_step = defaultdict(list)
        for rank in notes:
            for index, step in enumerate(rank["steps"]):
                by_step[index].append(step)
        first = notes[0]
        return cls(list(map(_of_ranks, by_step.values())), first["environment"], first["epsilon"], first["sources"])


def _of_ranks(steps: list[dict[str, Any]]) -> Step:
    exact = {phase: combine([step["exact"][phase] for step in steps]) for phase in steps[0]["exact"]}
    places = {phase: _together([step["places"].get(phase, {}) for step in steps]) for phase in NAMED_PHASES}
    return Step(steps[0]["number"], exact, steps[0]["settings"], _together([step["totals"] for step in steps]), places)


def _together(tables: list[dict[str, dict[str, Any]]]) -> dict[str, Sketch]:
    found = defaultdict(list)
    for table in tables:
        for name, fields in table.items():
            found[name].append(Sketch(**fields))
    return {name: combined(sketches) for name, sketches in found.items()}
