"""Takes the fingerprints of a step as it runs. None of it waits for a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from lightning_det.hashing import Hasher, Pending, combine, leaves
from lightning_det.ledger.hyperparameters import hyperparameters
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.record import UNSAVED, Record, Uncompared, When, group_of
from lightning_det.ledger.tensors import Named, Tensors

_NO_GRADIENT = 0


@dataclass
class Sample:
    """Digests by kind, which may still be on their way from the device."""

    taken: list[tuple[dict[str, tuple[str, ...]], Pending]] = field(default_factory=list)
    uncompared: Uncompared = frozenset()

    def ready(self) -> bool:
        return all(pending.ready() for _, pending in self.taken)

    def digests(self) -> dict[str, Named]:
        found: dict[str, Named] = {}
        for kinds, pending in self.taken:
            digests = pending.result()
            start = 0
            for kind, names in kinds.items():
                earlier_names, earlier = found.get(kind, ((), []))
                found[kind] = earlier_names + names, earlier + digests[start : start + len(names)]
                start += len(names)
        if "tracked" in found:
            found["tracked"] = _one_for_each_name(found["tracked"])
        return found


def _one_for_each_name(named: Named) -> Named:
    parts = defaultdict(list)
    for name, digest in zip(*named, strict=True):
        parts[name].append(digest)
    return tuple(parts), list(map(combine, parts.values()))


def record_of(when: When, digests: dict[str, Named], uncompared: Uncompared) -> Record:
    groups = {kind: group_of(kind, names, values) for kind, (names, values) in digests.items()}
    return Record(when, groups, uncompared)


class Recorder:
    def __init__(
        self,
        tensors: Tensors,
        rng_digests: Callable[[], Named],
        tracked: Callable[[], dict[str, Any]],
        caches: Callable[[], Iterable[str]],
        ignored: Ignored,
        warn: Callable[[str], None],
    ) -> None:
        self._tensors = tensors
        self._rng_digests = rng_digests
        self._tracked = tracked
        self._caches = caches
        self._ignored = ignored
        self._warn = warn
        self._hashers: defaultdict[Any, Hasher] = defaultdict(Hasher)
        self._opaque_types: set[str] = set()
        self._step = Sample()
        self._has_inputs = False

    def _take(self, sample: Sample, kind: str, named: Named, variant: int | str = 0) -> None:
        if (named := self._ignored.removed_from(kind, named))[0]:
            sample.taken.append(({kind: named[0]}, self._hashers[kind, variant].submit(named[1])))

    def begin_step(self) -> None:
        self._step = Sample()
        self._has_inputs = False

    def take_batch(self, batch: Any) -> None:
        found = leaves(batch, "batch")
        for description in found.opaque:
            name, _, kind = description.rpartition(" (")
            if kind not in self._opaque_types and not self._ignored.covers("batch", name):
                self._opaque_types.add(kind)
                self._warn(
                    f"{description} is not covered by the ledger, which cannot see into it. To have it covered, "
                    "pass its contents as tensors, arrays or plain Python values."
                )
        self._take(self._step, "batch", (tuple(found.names), found.values))

    def take_loss(self, loss: torch.Tensor) -> None:
        self.take_inputs()
        self._take(self._step, "loss", (("loss",), [loss]))

    def take_inputs(self) -> None:
        """Takes the generators and the optimizers' settings after the forward pass, to show a stray draw in it."""
        if not self._has_inputs:
            self._has_inputs = True
            self._take(self._step, "rng", self._rng_digests())
            self._take_settings(self._step)

    def _take_settings(self, sample: Sample) -> None:
        self._take(sample, "lr", self._tensors.learning_rates())
        self._take(sample, "hyperparameter", hyperparameters(self._tensors.groups()))

    def take_gradients(self, parameters: list[Any]) -> None:
        parameters = self._tensors.with_compared_gradients(parameters)
        gradients = [_NO_GRADIENT if (gradient := item.grad) is None else gradient for item in parameters]
        self._take(self._step, "grad", (self._tensors.names_of(parameters), gradients), len(parameters))

    def pass_over_gradients(self, parameters: list[Any]) -> None:
        """Records these gradients without comparing them. The optimizer step that uses them will compare them."""
        if parameters:
            self._step.uncompared = frozenset(("grad", name) for name in self._tensors.names_of(parameters))

    def take_unsaved(self, digests: Mapping[str, int]) -> None:
        if digests:
            self._take(self._step, UNSAVED, (tuple(digests), list(digests.values())))

    def has_taken(self, kind: str) -> bool:
        return any(kind in kinds for kinds, _ in self._step.taken)

    def end_step(self) -> Sample:
        self._take_state(self._step)
        return self._step

    def _take_state(self, sample: Sample, *, whole: bool = False) -> None:
        """Submits all tensors at once, since each submission costs several calls into the GPU's driver."""
        state = self._tensors.state()
        if not whole:
            state["buffer"] = self._ignored.removed_from("buffer", state["buffer"])
        values = [*chain.from_iterable(values for _, values in state.values())]
        kinds = {kind: names for kind, (names, _) in state.items() if names}
        sample.taken.append((kinds, self._hashers["state"].submit(values)))
        if "buffer" in kinds and not whole:
            sample.uncompared |= {("buffer", name) for name in self._caches()}
        for path, value in self._tracked().items():
            found = leaves(value, "")
            self._take(sample, "tracked", ((path,) * (len(found.values) + 1), [found.structure, *found.values]), path)

    def state(self) -> Sample:
        """The fingerprints of all that a checkpoint must give back."""
        sample = Sample()
        self._take_settings(sample)
        self._take_state(sample, whole=True)
        return sample

    def ending(self, callback_models: dict[str, int]) -> Sample:
        sample = Sample()
        self._take_state(sample)
        self._take(sample, "callback", (tuple(callback_models), list(callback_models.values())))
        return sample

    def validation(self, metrics: Mapping[str, torch.Tensor], batches: int) -> Sample:
        sample = Sample()
        self._take(sample, "validation", (("batches",), [batches]))
        self._take(sample, "metric", (tuple(metrics), list(metrics.values())))
        return sample
