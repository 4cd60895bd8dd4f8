"""Takes the fingerprints of a step as it runs. None of it waits for a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch

from lightning_det.hashing import Hasher, Pending, combine, leaves
from lightning_det.hashing.definition import DIGEST_BYTES, pack, unpack
from lightning_det.ledger.hyperparameters import OptimizerSettings
from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.record import UNSAVED, Record, Uncompared, When, group_of_packed
from lightning_det.ledger.tensors import Named, State, Tensors

_NO_GRADIENT = 0

_NamedBytes = tuple[tuple[str, ...], bytes]


class Sample:
    """Digests by kind, which may still be on their way from the device."""

    def __init__(self) -> None:
        self.uncompared: Uncompared = frozenset()
        # For each submission: its names by kind, and its digests.
        self._names: list[dict[str, tuple[str, ...]]] = []
        self._pending: list[Pending] = []

    def take(self, hasher: Hasher, named_by_kind: State) -> None:
        """Hashes the values in one submission."""
        names = {}
        values = []
        for kind, named in named_by_kind.items():
            if named[0]:
                names[kind] = named[0]
                values += named[1]
        if names:
            self._pending.append(hasher.submit(values))
            self._names.append(names)

    def has(self, kind: str) -> bool:
        return kind in chain.from_iterable(self._names)

    def extend(self, other: "Sample") -> None:
        self._pending += other._pending
        self._names += other._names

    def ready(self) -> bool:
        return all(map(Pending.ready, reversed(self._pending)))  # the latest is the likeliest to be missing

    def digests(self) -> State:
        return {kind: (names, unpack(packed)) for kind, (names, packed) in self._packed().items()}

    def record(self, when: When) -> Record:
        groups = {kind: group_of_packed(kind, names, packed) for kind, (names, packed) in self._packed().items()}
        return Record(when, groups, self.uncompared)

    def _packed(self) -> dict[str, _NamedBytes]:
        found: dict[str, _NamedBytes] = {}
        for names_by_kind, pending in zip(self._names, self._pending, strict=True):
            packed = pending.packed()
            end = 0
            for kind, names in names_by_kind.items():
                start = end
                end += DIGEST_BYTES * len(names)
                earlier_names, earlier = found.get(kind, ((), b""))
                found[kind] = earlier_names + names, earlier + packed[start:end]
        if "tracked" in found:
            found["tracked"] = _one_for_each_name(*found["tracked"])
        return found


def _one_for_each_name(names: tuple[str, ...], packed: bytes) -> _NamedBytes:
    parts = defaultdict(list)
    for name, digest in zip(names, unpack(packed), strict=True):
        parts[name].append(digest)
    return tuple(parts), pack(list(map(combine, parts.values())))


class Recorder:
    def __init__(
        self,
        tensors: Tensors,
        rng_digests: Callable[[], Named],
        tracked: Callable[[], dict[str, Any]],
        caches: Callable[[Named], Iterable[str]],
        ignored: Ignored,
        warn: Callable[[str], None],
    ) -> None:
        self._tensors = tensors
        self._rng_digests = rng_digests
        self._tracked = tracked
        self._caches = caches
        self._ignored = ignored
        self._warn = warn
        self._settings = OptimizerSettings()
        self._hashers: defaultdict[Any, Hasher] = defaultdict(Hasher)  # one for each list that recurs
        self._opaque_types: set[str] = set()
        self._step = Sample()
        self._has_inputs = False

    def _take(self, sample: Sample, kind: str, named: Named, variant: int | str = 0) -> None:
        if self._ignored.paths:
            named = self._ignored.removed_from(kind, named)
        sample.take(self._hashers[kind, variant], {kind: named})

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
            inputs = {"rng": self._rng_digests(), **self._settings.read(self._tensors.groups())}
            self._step.take(self._hashers["inputs"], inputs)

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
        return self._step.has(kind)

    def end_step(self) -> Sample:
        self._take_state(self._step)
        return self._step

    def _take_state(self, sample: Sample, *, whole: bool = False) -> None:
        """Submits all tensors at once, since each submission costs several calls into the GPU's driver."""
        state = self._tensors.state()
        buffers = state["buffer"]
        if self._ignored.paths and not whole:
            state["buffer"] = self._ignored.removed_from("buffer", buffers)
        sample.take(self._hashers["state"], state)
        if state["buffer"][0] and not whole:
            sample.uncompared |= {("buffer", name) for name in self._caches(buffers)}
        for path, value in self._tracked().items():
            found = leaves(value, "")
            self._take(sample, "tracked", ((path,) * (len(found.values) + 1), [found.structure, *found.values]), path)

    def state(self) -> Sample:
        """The fingerprints of all that a checkpoint must give back."""
        sample = Sample()
        sample.take(self._hashers["settings"], self._settings.read(self._tensors.groups()))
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
