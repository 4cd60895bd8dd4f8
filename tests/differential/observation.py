"""What a run of a program shows."""

import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """Where a series of draws was made."""

    what: str  # "samples", "order", "step" or "hook"
    stage: str
    source: int | str  # the number of a loader, or the library that a step or a hook drew from
    fit: int
    turn: int  # counts the stage's passes in a fit, or the hook's calls
    rank: int
    worker: int = 0

    def __str__(self):
        who = {
            "samples": f"the draws of {self.stage} loader {self.source}, worker {self.worker}",
            "order": f"the order of {self.stage} loader {self.source}",
            "step": f"the {self.source} draws of the model's {self.stage} steps",
            "hook": f"the {self.source} draws of {self.stage}_dataloader()",
        }
        return f"{who[self.what]} (fit {self.fit}, pass {self.turn}, rank {self.rank})"


class Call(NamedTuple):
    name: str
    stage: str | None
    loader: int | None
    rank: int

    def __str__(self):
        owner = "the module" if self.stage is None else f"{self.stage} loader {self.loader}"
        return f"{self.name!r} of {owner} on rank {self.rank}"


@dataclass
class Observation:
    draws: dict[Place, list] = field(default_factory=lambda: defaultdict(list))
    # By stage, loader, fit and pass, how often the ranks together saw each sample.
    coverage: dict[tuple, Counter] = field(default_factory=lambda: defaultdict(Counter))
    calls: Counter[Call] = field(default_factory=Counter)

    def add(self, other):
        self.draws.update(other.draws)
        self.calls.update(other.calls)
        for key, samples in other.coverage.items():
            self.coverage[key].update(samples)


class Tally:
    """Counts a rank's calls in a file, which its workers reach too and which no restored attribute can undo."""

    def __init__(self, path, rank):
        self._path, self._rank = path, rank
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def counter(self, stage=None, loader=None):
        return lambda name: os.write(self._file, json.dumps([name, stage, loader]).encode() + b"\n")

    def read(self):
        lines = Counter(self._path.read_text().splitlines())
        return Counter({Call(*json.loads(line), self._rank): times for line, times in lines.items()})
