"""The observer that does one rank's part of a check: it saves midway, traces, stops the run and reports."""

from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from lightning_det.diagnose.inside.faults import as_own_work
from lightning_det.diagnose.inside.holdings import Holdings
from lightning_det.diagnose.inside.host import CommandHost
from lightning_det.diagnose.inside.reporter import Reporter
from lightning_det.diagnose.job import Files, Job
from lightning_det.diagnose.trace.tracer import Tracer
from lightning_det.hashing import leaves
from lightning_det.objects import rngs


class Probe(Reporter):
    def __init__(self, job: Job, host: CommandHost, *, added: str | None = None) -> None:
        """`added` names what the command has added to a script that does not use this package by itself."""
        super().__init__(job, host)
        self._save_at = job.save_at
        self._stop_at = job.stop_at
        self._notes |= {"added": added, "why_no_resume": host.why_no_resume, "validations": 0, "epoch_ends": 0}
        self._tracer: Tracer | None = None
        self._tracing = ExitStack()

    def _state(self) -> dict[str, dict[str, int]]:
        digests = self._run.recorder.state().digests()
        return {kind: dict(zip(*named, strict=True)) for kind, named in digests.items()}

    @as_own_work
    def on_training_start(self) -> None:
        self._notes["attributes_at_start"] = Holdings(self._host).digests()
        if not self._job.resumes:
            self._trace_if_due()

    @as_own_work
    def on_restored(self) -> None:
        if not self._job.resumes:  # the script has resumed from a checkpoint of its own
            return
        error = self._run.report.divergence
        if error and error.check == "restore":
            fields = ("step", "epoch", "batch_idx", "rank", "kind", "names")
            self._notes["not_restored"] = {name: getattr(error, name) for name in fields}
        holdings = Holdings(self._host)
        self._notes["attributes_midway"] = holdings.digests()
        if wanted := self._job.given_back:
            stored = torch.load(Files(self._job.resumes).attributes(self._run.ranks.rank), weights_only=True)
            holdings.give_back({name: stored[name] for name in wanted if name in stored})
        self._trace_if_due()

    @as_own_work
    def on_batch_start(self, batch: Any) -> None:
        done = self._run.position.batches - 1
        if "start" not in self._notes:
            self._start(done)
        assert self._stop_at is not None
        if done >= self._stop_at:
            self._finish(done)
        self._notes["epoch_ends"] = self._now().epoch - self._notes["first_epoch"]
        ran = done - self._notes["start"]
        total = self._stop_at - self._notes["start"]
        self._show_progress(ran, total, f"batch {ran + 1} of {total}")
        if self._tracer:
            self._trace_state()
            self._tracer.stage = f"batch {done}"
            self._tracer.add_batch(leaves(batch, "batch").values)

    def _start(self, done: int) -> None:
        run = self._run
        if self._stop_at is None:
            self._plan(done)
        found = run.rngs.globals | run.rngs.held()
        self._notes |= {
            "start": done,
            "save_at": self._save_at,
            "stop_at": self._stop_at,
            "first_epoch": self._now().epoch,
            "seeds": [run.seeding.seeds.own, torch.initial_seed()],
            "state_at_start": self._state(),
            "generators": {name: rngs.digest(rng) for name, rng in found.items()},
            "data_generators": {name: rngs.digest(rng) for name, rng in run.data.slots.training_rngs().items()},
        }

    def _plan(self, done: int) -> None:
        """The first run decides where all runs save and stop. A short script saves halfway through its own steps."""
        steps = self._job.steps
        window = self._host.batches_per_step()
        left = self._host.steps_left()
        midway = steps // 2 * window if left >= steps else max(int(left * window) // 2, 1)
        self._save_at = done + midway
        self._stop_at = done + steps * window

    @torch.compiler.disable
    @as_own_work
    def on_loss(self, loss: Any) -> None:
        if self._tracer:
            self._tracer.add_result([loss])

    on_output = on_loss

    @as_own_work
    def on_batch_end(self) -> None:
        if self._run.position.batches == self._save_at and not (self._job.resumes or self._host.why_no_resume):
            self._save()
        self._trace_if_due()

    def _save(self) -> None:
        self._host.save_checkpoint(self._job.files.checkpoint)
        holdings = Holdings(self._host)
        at_start = self._notes["attributes_at_start"]
        digests = holdings.digests()
        changed = holdings.packed([name for name in digests if digests[name] != at_start.get(name)])
        torch.save(changed, self._job.files.attributes(self._run.ranks.rank))
        # A list is most often a mere log, so the search for a cause tries lists last.
        kept = sorted(changed, key=lambda name: isinstance(changed[name], list))
        self._notes |= {"attributes_midway": digests, "kept": kept, "inexact": self._run.data.flaw}

    @as_own_work
    def on_validation_start(self) -> None:
        self._notes["validations"] += 1
        if self._tracer:
            self._tracer.is_paused = not self._job.trace_validation

    @as_own_work
    def on_validation_end(self) -> None:
        if self._tracer:
            self._tracer.is_paused = False
            if self._job.trace_validation:
                metrics = self._host.validation_metrics()
                self._tracer.add_result([metrics.get(name) for name in self._host.monitored_metrics()])

    @as_own_work
    def on_training_end(self) -> None:
        self._notes["epoch_ends"] += 1
        self._finish(self._run.position.batches)

    @as_own_work
    def on_run_end(self) -> None:
        """Only a run that had nothing to train comes this far."""
        self._report()

    def _trace_if_due(self) -> None:
        """A step's trace begins where the step before ended, since hooks and loading in between may be the cause."""
        first = self._job.trace_from
        batches = self._run.position.batches
        if first is not None and batches >= first and not self._tracer:
            self._tracer = Tracer(self._run.tensors.modules(), self._job.filler)
            self._tracing.enter_context(self._tracer.tracing())
        if self._tracer:
            self._tracer.stage = f"before batch {batches}"

    def _trace_state(self) -> None:
        assert self._tracer
        self._tracer.add_result([value for _, values in self._run.tensors.state().values() for value in values])

    def _finish(self, done: int) -> NoReturn:
        run = self._run
        if self._tracer:
            self._trace_state()
            self._tracing.close()
            self._tracer.trace.write(self._job.files.trace(run.ranks.rank))
        run.ledger.agree(final=True)
        self._notes |= {"end": done, "state_at_end": self._state(), "monitored": self._host.monitored_metrics()}
        self._host.close()
        self._report()
