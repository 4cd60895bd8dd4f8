"""What one run of the script computed in its first steps. It holds far more than a golden file keeps."""

import re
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


def output_name(module: str, call: int, number: int) -> str:
    """Names the tensor with that `number` among those that a module returns from one `call` in a batch."""
    return module if call == number == 1 else f"{module}#{call}#{number}"


def module_and_call(output: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(.*)#(\d+)#\d+", output)
    return (parts[1], int(parts[2])) if parts else (output, 1)


@dataclass
class Step:
    number: int
    # Digests of what no rounding changes: the whole numbers among the `data`, and the generators after the `draws`.
    exact: dict[str, int] = field(default_factory=dict)
    # Each is the mean over the trained parameters, which regrouping them leaves as it is.
    settings: dict[str, float] = field(default_factory=dict)
    # All tensors of a phase together, which renaming or regrouping the modules leaves as they are.
    totals: dict[str, Sketch] = field(default_factory=dict)
    # By phase and name, in the order of execution.
    places: dict[str, dict[str, Sketch]] = field(default_factory=dict)

    def at(self, phase: str, name: str) -> Sketch | None:
        return self.places.get(phase, {}).get(name)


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


def _together(tables: list[dict[str, list[Any]]]) -> dict[str, Sketch]:
    found = defaultdict(list)
    for table in tables:
        for name, fields in table.items():
            found[name].append(Sketch(*fields))
    return {name: combined(sketches) for name, sketches in found.items()}
