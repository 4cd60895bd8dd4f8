"""The observer that does one rank's part of a replay: it compares each step, and looks closely at the wanted one."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, NoReturn

import torch

from lightning_det.data.loader_group import LoaderGroup
from lightning_det.diagnose.guard.shadow import reading_originals
from lightning_det.diagnose.inside.debugger import Debugger
from lightning_det.diagnose.inside.faults import as_own_work
from lightning_det.diagnose.inside.host import CommandHost
from lightning_det.diagnose.inside.reporter import Reporter
from lightning_det.diagnose.inside.samples import Samples
from lightning_det.diagnose.inside.tensors import cpu_copy, norm_of
from lightning_det.diagnose.inside.verifier import Verifier
from lightning_det.diagnose.job import Job
from lightning_det.diagnose.phrases import counted
from lightning_det.diagnose.replay.target import history_of
from lightning_det.diagnose.trace.non_finite import NonFiniteTracer
from lightning_det.hashing import leaves
from lightning_det.ledger.record import STEP, When
from lightning_det.ledger.recorder import Sample
from lightning_det.ledger.tensors import parameters_of
from lightning_det.ranks.group import collect


def _observing(method: Callable[..., None]) -> Callable[..., None]:
    """Keeps a method out of the user's compiled code, and lets it read the ledger past the script's diverted files."""

    @wraps(method)
    def observing(*arguments: Any) -> None:
        with reading_originals():
            method(*arguments)

    return torch.compiler.disable(as_own_work(observing))


class Replayer(Reporter):
    """Follows the steps through the `Run`, since a resume may leave out some of the user's hooks."""

    def __init__(self, job: Job, host: CommandHost) -> None:
        super().__init__(job, host)
        assert job.replay
        self._wanted = job.replay
        self._verifier: Verifier | None = None
        self._samples: Samples | None = None
        self._debugger: Debugger | None = None
        self._tracer: NonFiniteTracer | None = None
        self._tracing = ExitStack()
        self._step = 0
        self._losses: list[float] = []  # of the batch that is running
        self._verified: set[int] = set()
        self._steps: dict[int, dict[str, Any]] = {}
        self._saved: dict[str, Any] = {"batches": [], "gradients": {}}
        self._notes |= {"batches": [], "verified_batches": 0, "first_non_finite_step": None, "was_traced": False}

    @property
    def _is_wanted(self) -> bool:
        return self._step == self._wanted.step

    @property
    def _is_shown(self) -> bool:
        return self._wanted.first_shown <= self._step <= self._wanted.step

    @_observing
    def on_setup(self) -> None:
        self._history = history_of(self._wanted.branch)
        ranks = len(self._history.tip.ranks)
        started = self._host.world_size()
        if started != ranks:
            self._job.refuse(
                f"the environment has changed: the run had {counted(ranks, 'rank')} (its world size), and this command "
                f"starts {started}. Give the script the run's devices, or under Lightning on fewer devices the "
                f"strategy DeterministicDDPStrategy(ranks={ranks})."
            )

    @_observing
    def on_training_data(self, group: LoaderGroup) -> None:
        self._samples = Samples(group)
        group.surroundings.observers[:] = [self._samples]

    @_observing
    def on_batch_due(self) -> None:
        self._step = self._now().step
        if not self._verifier:
            self._start()
        first = self._notes["first_step"]
        last = self._wanted.step
        self._show_progress(self._step - first, last + 1 - first, f"step {self._step} of {last}")
        # A trace runs compiled code eagerly, which gives other bits.
        is_compiled = bool(torch._dynamo.utils.counters.get("frames"))
        if self._is_wanted and self._wanted.trace and not self._tracer and (self._wanted.must_trace or not is_compiled):
            self._job.files.tracing.touch()
            state = self._run.tensors.state()
            self._tracer = NonFiniteTracer(self._run.tensors.modules(), state["param"], state["buffer"])
            self._tracing.enter_context(self._tracer.tracing())

    def _start(self) -> None:
        if self._step > self._wanted.step:
            self._job.refuse(
                f"the script began at step {self._step}, after step {self._wanted.step}. If it loads a checkpoint by "
                "itself, give it arguments that start a new run. If a running job has replaced the checkpoint "
                "meanwhile, run the command again."
            )
        self._verifier = Verifier(self._run, self._history)
        restore = self._run.report.divergence
        self._notes |= {
            "first_step": self._step,
            "first_batch": self._run.position.batches,
            "environment": self._run.environment(),
            "seed": self._run.seeding.seeds.shared,
            "not_restored": restore and {restore.kind: restore.names},
        }

    @_observing
    def on_step_begun(self) -> None:
        self._losses = []
        if not self._is_wanted:
            return
        if self._wanted.save and "state_dict" not in self._saved:
            self._saved["state_dict"] = cpu_copy(self._run.host.model.state_dict())
        if self._wanted.debug and self._run.ranks.rank == 0:
            self._debugger = self._debugger or Debugger(self._job)
            matched = counted(len(self._verified - {self._step}), "step")
            banner = f"At {self._now().spoken}, after {matched} that matched. Enter c to have it compared."
            self._debugger.stop_in(self._host.step_function(), banner)

    @_observing
    def on_batch(self, batch: Any) -> None:
        if self._tracer:
            self._tracer.add_batch(leaves(batch, "batch").values)
        if self._is_wanted and self._wanted.save:
            self._saved["batches"].append(cpu_copy(batch))

    @_observing
    def on_loss(self, loss: Any) -> None:
        if not isinstance(loss, torch.Tensor):  # a loop may record anything as its loss
            return
        self._losses.append(float(loss.detach().double().mean()))
        if self._tracer:
            self._tracer.add_result([loss])

    def _summary(self) -> dict[str, Any]:
        return self._steps.setdefault(self._step, {"losses": [], "norms": {}})

    @_observing
    def on_gradients(self, optimizer: Any) -> None:
        if not self._is_shown:
            return
        parameters = parameters_of(optimizer)
        named = zip(self._run.tensors.names_of(parameters), parameters, strict=True)
        gradients = {name: item.grad for name, item in named if item.grad is not None}
        self._summary()["norms"] |= {name: norm_of(gradient) for name, gradient in gradients.items()}
        if self._tracer:
            self._tracer.add_result(list(gradients.values()))
        if self._is_wanted and self._wanted.save:
            self._saved["gradients"] |= cpu_copy(gradients)

    @_observing
    def on_output(self, loss: Any) -> None:
        loaders = self._samples.take(self._host.pulls_of_batch()) if self._samples else []
        if isinstance(loss, torch.Tensor):
            self._losses = []
            self.on_loss(loss)
        # The host has divided each batch's loss by the number of batches in a step.
        losses = [sum(self._losses) * self._host.batches_per_step()] if self._losses else []
        if self._is_shown:
            self._summary()["losses"] += losses
        if not all(map(math.isfinite, losses)) and self._notes["first_non_finite_step"] is None:
            self._notes["first_non_finite_step"] = self._step
        if self._is_wanted:
            now = self._now()
            place = {"epoch": now.epoch, "batch_idx": now.batch_idx}
            self._notes["batches"].append(place | {"loss": next(iter(losses), None), "loaders": loaders})
        if self._tracer:
            self._tracer.end_batch()
            if self._now().step > self._step:
                self._end_trace()

    def _end_trace(self) -> None:
        if tracer := self._tracer:
            self._tracer = None
            self._tracing.close()
            self._notes |= {"was_traced": True, "non_finite": tracer.origin()}

    @_observing
    def on_record(self, when: When, sample: Sample) -> None:
        verifier = self._verifier
        if not verifier:  # a validation that was due at the checkpoint
            return
        is_finite = all(map(math.isfinite, self._losses))
        is_same = verifier.compare(sample.record(when), is_finite=is_finite)
        if when.moment != STEP:
            return
        everyones = self._run.ranks.exchange((is_same, bool(verifier.difference), verifier.has_ended))
        are_same, differ, have_ended = zip(*everyones, strict=True)
        if all(are_same):
            self._verified.add(when.step)
            self._notes["verified_batches"] += 1
        # If the ledger lacks the wanted step's last batch, the next recorded batch proves that step's outcome.
        is_proven = all(are_same) and self._now().step > self._wanted.step
        if is_proven or any(differ) or any(have_ended):
            self._finish(is_proven=is_proven, ending="ledger")

    @_observing
    def on_training_end(self) -> None:
        self._finish(is_proven=False, ending="script")

    on_run_end = on_training_end  # for a run that had nothing to train

    def _finish(self, *, is_proven: bool, ending: str) -> NoReturn:
        self._end_trace()
        if is_proven and self._wanted.save:
            self._save()
        self._notes |= (self._verifier.notes() if self._verifier else {"difference": None}) | {
            "is_proven": is_proven,
            "ending": ending,
            "last_step": self._now().step,
            "verified": sorted(self._verified),
            "steps": [{"step": step, **summary} for step, summary in self._steps.items()],
        }
        self._report()

    def _save(self) -> None:
        batches = self._saved.pop("batches")
        everyones = collect(self._run.ranks, batches)
        if self._run.ranks.rank == 0:
            batch = batches[0] if len(batches) == 1 else batches
            torch.save(self._saved | {"batch": batch, "batches": everyones}, self._job.files.saved)
