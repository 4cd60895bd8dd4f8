"""Values that the user's own code hands in. Each is compared under its name, with the runs that have that name."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning_det.hashing import Hasher, combine, fingerprint, leaves
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.recorder import Sample


class UserValues:
    def __init__(self, ignored: Ignored) -> None:
        self._ignored = ignored
        self._hashers: defaultdict[str, Hasher] = defaultdict(Hasher)
        self._of_step = Sample()
        self._metrics: dict[str, int] = {}
        self._has_all_metrics = True

    def _compared(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if not self._ignored.covers("metric", name)}

    def take_of_step(self, values: Mapping[str, Any]) -> None:
        for name, value in self._compared(values).items():
            found = leaves(value, "")
            digests = [found.structure, *found.values]
            self._of_step.take(self._hashers[name], {"tracked": ((name,) * len(digests), digests)})

    def take_metrics(self, values: Mapping[str, Any]) -> None:
        """They go into the next record, since only the script knows how often and where it validates."""
        for name, value in self._compared(values).items():
            self._metrics[name] = combine([self._metrics.get(name, 0), fingerprint(value)])

    def skip_first_metrics(self) -> None:
        """The recorded run may have given some of the next record's metrics before it saved."""
        self._has_all_metrics = False

    def forget_metrics(self) -> None:
        self._metrics = {}
        self._has_all_metrics = True

    def added_to(self, sample: Sample) -> Sample:
        sample.extend(self._of_step)
        if self._has_all_metrics and (metrics := self._metrics):
            sample.take(Hasher(), {"metric": (tuple(metrics), list(metrics.values()))})
        self._of_step = Sample()
        self._metrics = {}
        return sample
