"""The observer that does one rank's part of `golden`: it sketches what each of the first steps computes."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lightning_det.diagnose.golden.sketch import PROJECTIONS, Sketch, combined, distance, local_part, sketch_of
from lightning_det.diagnose.golden.trial import DETAILED_STEPS, Step
from lightning_det.diagnose.inside.faults import as_own_work
from lightning_det.diagnose.inside.host import CommandHost
from lightning_det.diagnose.inside.outputs import Outputs
from lightning_det.diagnose.inside.reporter import Reporter
from lightning_det.diagnose.job import Job
from lightning_det.hashing import combine, fingerprint, leaves
from lightning_det.ledger.tensors import parameters_of

# These choose an optimizer's implementation, and not what it computes.
_NO_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Some implementations of Adam take 1 - 0.999 in float32, which moves an update by this much.
_ROUNDING_OF_UPDATES = 2**-17


class Sketcher(Reporter):
    """All batches that the host counts under one step number make one step."""

    def __init__(self, job: Job, host: CommandHost) -> None:
        super().__init__(job, host)
        self._steps: list[Step] = []
        self._sources: list[dict[str, list[str | None]]] = []
        self._step: Step | None = None
        self._is_in_batch = False
        self._totals: defaultdict[str, list[Sketch]] = defaultdict(list)
        self._exact: dict[str, list[int]] = {"data": [], "draws": []}
        self._gradients: defaultdict[str, list[Sketch]] = defaultdict(list)
        self._settings: defaultdict[str, list[float]] = defaultdict(list)
        self._rngs: dict[str, int] = {}
        self._weights: dict[str, Sketch] = {}
        self._buffers: dict[str, Sketch] = {}

    @as_own_work
    def on_training_start(self) -> None:
        self._outputs = Outputs(self._job, self._run.host.device)

    @as_own_work
    def on_batch_start(self, batch: Any) -> None:
        number = self._now().step
        if self._step and self._step.number != number:
            self._end_step()
        if len(self._steps) >= self._job.steps:
            self._finish()
            return
        if not self._steps and not self._step:
            self._start()
        self._step = self._step or Step(number)
        self._show_progress(len(self._steps), self._job.steps, f"step {len(self._steps) + 1} of {self._job.steps}")
        self._is_in_batch = True
        self._rngs = dict(zip(*self._run.rngs.digests(), strict=True))
        self._outputs.watch(self._run.tensors.modules())

    def _start(self) -> None:
        weights = self._state("param")
        floats = [tensor for tensor in weights.values() if tensor.is_floating_point()]
        self._outputs.epsilon = max((torch.finfo(tensor.dtype).eps for tensor in floats), default=0.0)
        if self._job.nudge:
            _nudge(floats, self._job.nudge)
        self._weights = {name: sketch_of(tensor) for name, tensor in weights.items()}
        self._buffers = {name: sketch_of(tensor) for name, tensor in self._state("buffer").items()}
        self._totals["weights"] = list(self._weights.values())

    def _state(self, kind: str) -> dict[str, torch.Tensor]:
        named = zip(*self._run.ignored.removed_from(kind, self._run.tensors.state()[kind]), strict=True)
        return {name: tensor for name, tensor in named if not (is_lazy(tensor) or tensor.is_meta)}

    @torch.compiler.disable
    @as_own_work
    def on_batch(self, batch: Any) -> None:
        """Only arrays count, since a batch's text may be a path, which is another in each checkout."""
        self._outputs.begin_batch()
        found = leaves(batch, "batch")
        for value in self._run.ignored.removed_from("batch", (tuple(found.names), found.values))[1]:
            if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
                self._totals["data"].append(sketch_of(value))
            elif isinstance(value, torch.Tensor):
                self._exact["data"].append(fingerprint(value))

    @torch.compiler.disable
    @as_own_work
    def on_loss(self, loss: Any) -> None:
        if isinstance(loss, torch.Tensor):
            sketch = sketch_of(loss)
            self._totals["loss"].append(sketch._replace(ulp=max(sketch.ulp, self._outputs.epsilon * sketch.norm)))

    @torch.compiler.disable
    @as_own_work
    def on_gradients(self, optimizer: Any) -> None:
        parameters = self._run.tensors.with_compared_gradients(parameters_of(optimizer))
        for name, parameter in zip(self._run.tensors.names_of(parameters), parameters, strict=True):
            if parameter.grad is not None:
                self._gradients[name].append(sketch_of(parameter.grad))
        for group in optimizer.param_groups:
            trained = sum(parameter.requires_grad for parameter in group["params"])
            for name, value in _settings_of(group):
                self._settings[name] += [value] * trained

    @as_own_work
    def on_batch_end(self) -> None:
        """A generator that the batch has not drawn from may be unseeded, and is left out."""
        self._is_in_batch = False
        self._outputs.stop()
        now = zip(*self._run.rngs.digests(), strict=True)
        self._exact["draws"] += sorted(digest for name, digest in now if self._rngs.get(name) != digest)

    def on_validation_start(self) -> None:
        self._outputs.stop()

    def on_validation_end(self) -> None:
        if self._is_in_batch:
            self._outputs.watch(self._run.tensors.modules())

    @as_own_work
    def on_training_end(self) -> None:
        if self._outputs.sketches or self._gradients or "loss" in self._totals:  # or a loop has left its last batch
            self._end_step()
        self._finish()

    @as_own_work
    def on_run_end(self) -> None:
        """Only a run that had nothing to train comes this far."""
        self._notes |= {"steps": [], "sources": [], "environment": {}, "epsilon": 0.0}
        self._report()

    def _end_step(self) -> None:
        step = self._step
        assert step
        if self._is_in_batch:  # a loop has left its body by `break`
            self.on_batch_end()
        outputs = self._outputs
        # The backward pass reaches the modules in the opposite order.
        turns = {name: turn for turn, name in enumerate(outputs.sketches)}
        backwards = sorted(self._gradients, key=lambda name: turns.get(name.rpartition(".")[0], -1))[::-1]
        step.places = {
            "forward": {name: combined(calls) for name, calls in outputs.sketches.items()},
            "backward": {name: combined(self._gradients[name]) for name in backwards},
            "optimizer": self._updates(),
            "buffers": self._changed_buffers(),
        }
        totals = self._totals | {phase: list(named.values()) for phase, named in step.places.items()}
        del totals["forward"]  # its total would change with the way in which the code is cut into modules
        step.totals = {phase: combined(sketches) for phase, sketches in totals.items() if sketches}
        step.exact = {phase: combine(digests) for phase, digests in self._exact.items()}
        step.settings = {name: statistics.mean(values) for name, values in self._settings.items() if values}
        if len(self._steps) >= DETAILED_STEPS:
            for named in step.places.values():
                named.update({name: sketch._replace(sums=[]) for name, sketch in named.items()})
        self._steps.append(step)
        self._sources.append(outputs.sources)
        self._step = None
        outputs.sketches = {}
        outputs.sources = {}
        self._totals.clear()
        self._gradients.clear()
        self._settings.clear()
        self._exact = {"data": [], "draws": []}

    def _updates(self) -> dict[str, Sketch]:
        """The sums are linear, so those of the update follow from those of the weights. The digest is the weights'."""
        before = self._weights
        self._weights = {name: sketch_of(tensor) for name, tensor in self._state("param").items()}
        updates = {}
        for name, after in self._weights.items():
            start = before[name].sums if name in before else [0.0] * PROJECTIONS
            norm = distance(after.sums, start)
            sums = [new - old for new, old in zip(after.sums, start, strict=True)]
            updates[name] = after._replace(norm=norm, ulp=after.ulp + _ROUNDING_OF_UPDATES * norm, sums=sums)
        return updates

    def _changed_buffers(self) -> dict[str, Sketch]:
        """A constant buffer, such as a mask, shows in the outputs, and may come and go in a rewrite."""
        before = self._buffers
        self._buffers = {name: sketch_of(tensor) for name, tensor in self._state("buffer").items()}
        return {name: now for name, now in self._buffers.items() if now.digest != before.get(name, now).digest}

    def _finish(self) -> None:
        self._outputs.close()
        self._notes |= {
            "steps": list(map(vars, self._steps)),
            "sources": self._sources,
            "environment": self._run.environment(),
            "epsilon": self._outputs.epsilon,
        }
        self._run.ledger.agree(final=True)
        self._host.close()
        self._report()


def _nudge(weights: list[torch.Tensor], epsilon: float) -> None:
    """Moves each weight up or down by one ulp of a type with that `epsilon`, alike on all ranks."""
    rng = torch.Generator().manual_seed(0)
    for tensor in map(local_part, weights):
        signs = torch.randint(2, tensor.shape, generator=rng, dtype=torch.int8, device="cpu") * 2 - 1
        # An ulp is between 0.5 and 1 times `epsilon` of a value, so 0.75 rounds to one ulp everywhere.
        tensor.addcmul_(tensor, signs.to(tensor), value=0.75 * epsilon)


def _settings_of(group: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key in sorted(group.keys() - _NO_SETTINGS, key=str):
        values = group[key] if isinstance(group[key], list | tuple) else [group[key]]
        for index, value in enumerate(values):
            if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
                yield f"{key}[{index}]" if len(values) > 1 else str(key), float(value)
