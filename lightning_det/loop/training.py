"""A core `Run`, with the state that lets a resume run the script's code before a pass again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from lightning_det.core.components import part_of
from lightning_det.core.entry import Entry
from lightning_det.core.observer import HookObserver
from lightning_det.core.options import Options
from lightning_det.core.run import Run
from lightning_det.ledger.report import Report
from lightning_det.loop.host import LoopHost
from lightning_det.loop.idle_loaders import IdleLoaders
from lightning_det.loop.loader_numbers import LoaderNumbers
from lightning_det.loop.loading import Loading
from lightning_det.loop.repeated_top import RepeatedTop
from lightning_det.loop.rewinding import TrainingModes, TrainingRngs
from lightning_det.loop.settings import OptimizerSettings
from lightning_det.loop.step_body import StepBody
from lightning_det.loop.tracking import TrackedInLoop

# The script's code before a pass may read these, so a resume inside the pass gives them back ahead of the rest.
_READ_BEFORE_PASS = ("tracked_variables", "tracked", "modes", "loader_numbers")


class Training:
    def __init__(self, host: LoopHost, options: Options, report: Report, observer: HookObserver) -> None:
        variables = host.variables
        position = host.position
        self.host = host
        self._variables = variables
        self._position = position
        self._observer = observer
        run = Run(self.host, options, report)
        self.run = run
        numbers = LoaderNumbers(variables)
        modes = TrainingModes(run.tensors, run.modes)
        self.loading = Loading(run, position, variables, numbers, observer)
        self.body = StepBody(run, position, modes)
        self._rngs = TrainingRngs(run, position)
        self._settings = OptimizerSettings(host)
        self._idle_loaders = IdleLoaders(variables, position, self.loading.loaders)
        self.top = RepeatedTop(run, position)
        run.components.add("optimizer_settings", self._settings, before="tracked")
        run.components.add("tracked_variables", variables.tracked, before="tracked")
        run.components.add("tracked", TrackedInLoop(host, options.track, variables.tracked, run.messages.warn))
        run.components.add("modes", modes)
        run.components.add("generators", self._rngs)
        run.components.add("loader_numbers", numbers, before="data")
        run.components.add("data", self.loading)
        run.components.add("line_of_save", self.top)
        run.components.add("idle_loaders", self._idle_loaders)
        run.gradients.watch_optimizers()
        run.closing.callback(self.body.close)
        run.closing.callback(self.top.follow, None)
        run.model_is_ready()

    def load(self, entry: Entry, *, is_in_pass: bool) -> None:
        run = self.run
        resume = run.load(entry)
        resume.match_optimizers_by_name()
        if is_in_pass:
            run.components.restore(part_of(resume.snapshot, resume.snapshot.keys() & _READ_BEFORE_PASS))
        resume.go_to_position()

    def take_variables(self) -> None:
        """The script has called `epochs` or `steps`, or `batches` outside of them. Its objects count from here."""
        self.run.user_state.watch.start()
        self.run.user_state.watch.add_new_roots()
        self._settings.find_schedulers()
        if self._observer not in self.run.observers:
            self.run.observers.append(self._observer)
            self._observer.on_training_start()

    def go_before_pass(self, number: int) -> None:
        """The script's code before that pass of the epoch runs again, and must find what it found."""
        resume = self.run.resume
        assert resume
        self._rngs.go_before_pass(resume.snapshot["generators"], number)
        if resume.is_own:
            self.run.user_state.go_back(resume.snapshot["user_state"], str(number), with_data=True)
        self._settings.go_before_pass(resume.snapshot["optimizer_settings"], number)

    def begin_epoch(self) -> None:
        self._rngs.begin_epoch()
        self._settings.begin_epoch()
        self._idle_loaders.mark()
        self._variables.forget_discarded()
        self.run.user_state.forget_marks()
        self._mark_before_next_pass()
        self.loading.begin_epoch()

    def _mark_before_next_pass(self) -> None:
        """A resume inside that pass runs the script's code from here again."""
        if not self.run.resume:
            self.run.user_state.mark(str(self._position.counts.passes_in_epoch), with_data=True)

    def restore(self) -> None:
        run = self.run
        self.take_variables()
        for parameter in run.tensors.parameters()[1]:
            parameter.grad = None  # the script may have run a step to warm up, or to load the optimizer
        run.restore(self.loading.confirm)
        with self._rngs.preserved():
            self._idle_loaders.make_iterators()
        run.steps.user_values.skip_first_metrics()
        self.loading.watch_script()

    def begin_pass(self, *, is_resumed: bool) -> None:
        self.body.begin_pass()
        if not is_resumed:
            self.run.rngs.watch()
            self._settings.begin_pass()
        self.run.fix_order_of_sums()  # not at the first batch, which some rank may lack

    def begin_steps(self, *, is_resumed: bool) -> None:
        self._position.begin_steps()
        self.begin_pass(is_resumed=is_resumed)
        self._rngs.begin_steps()
        self.body.watch_backward()

    def begin_step(self, batch: Any) -> None:
        self._position.begin_step()
        self._observer.on_batch_start(batch)
        self._rngs.begin_step()
        if self._position.counts.is_at_top:
            self._idle_loaders.mark()
        self.body.begin(batch)

    def end_step(self) -> None:
        self.top.end_step()
        self.body.end()
        self._observer.on_batch_end()

    def end_pass(self) -> None:
        if self._position.counts.is_in_epoch:
            self._rngs.end_pass()
            self._settings.end_pass()
            self._mark_before_next_pass()

    @contextmanager
    def validating(self) -> Iterator[None]:
        with self._rngs.validating(), self.run.validating(self._position.phase.value):
            self._observer.on_validation_start()
            yield
            self._observer.on_validation_end()

    def finish(self) -> None:
        self.body.settle()
        self._observer.on_training_end()
        with self._rngs.as_on_resume():
            self.run.finish()

    def entry(self, flaw: str | None) -> Entry:
        run = self.run
        if self._position.batch_begun and self.body.has_trained():
            self._position.counts.is_at_top = False
        if self.top.is_at_save():
            with self._rngs.preserved(), torch.inference_mode(False):
                self.top.restore_values()
        self.top.announce_values()
        with run.rngs_preserved(), self._rngs.as_on_resume(), torch.inference_mode(False):
            return run.entry(replace(self._position.present(), flaw=flaw), whole_on_each_rank=True)
