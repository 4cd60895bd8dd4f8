"""One run on one rank: all that a host calls. `tests/core/plain_host.py` is a whole host.

run = Run(host, options)
run.model_is_ready()
run.load(entry, path).go_to_position()  # or run.begin()
for batch in run.batches(loader, epoch):
    with run.step(batch) as step:
        step.take_loss(loss)
    if run.stops.agreed():
        save(run.entry())
run.finish()
run.close()
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from lightning_det.core.entry import Entry, named, place_of
from lightning_det.core.host import Host
from lightning_det.core.options import Options
from lightning_det.core.parts import Parts
from lightning_det.core.resuming import ConfirmData, LateData, Resume
from lightning_det.core.saving import make_entry
from lightning_det.core.steps import Steps
from lightning_det.data.loader import TRAIN
from lightning_det.data.slots import Slot
from lightning_det.hashing.class_caches import forget_classes
from lightning_det.kernels import uncovered_dropout
from lightning_det.ledger.record import EPOCH_END
from lightning_det.ledger.report import Report
from lightning_det.objects.rngs import preserved
from lightning_det.ranks.ddp import limit_of_hook
from lightning_det.state.ddp import DDPState
from lightning_det.state.stateful import Point
from lightning_det.state.user.advice import UnsavedWarning

# The ranks compare notes once in this many batches, and at every checkpoint.
_BATCHES_BETWEEN_AGREEMENTS = 32


class Run(Parts):
    def __init__(self, host: Host, options: Options, report: Report | None = None) -> None:
        super().__init__(host, options, report or Report())
        self.report = self.reporting.report
        self.steps = Steps(self)
        self.writer = self.ranks.broadcast(secrets.token_hex(8))  # names this run in its checkpoints
        self.resume: Resume | None = None  # from `load` until `restore`
        self.closing = ExitStack()
        self._late_data: LateData | None = None
        self._validation_change: str | None = None
        self._unsaved_warning = UnsavedWarning(self.user_state, host.phrases.passing)
        self._has_begun_batches = False
        self._has_fixed_sums = False

    # The start.

    def model_is_ready(self) -> None:
        """Called once the model and its optimizers are as training will find them."""
        self.modes.take_baseline()
        for number, model in enumerate(self.host.ddp_models()):
            self.components.add(self.host.name_of_ddp(number), DDPState(model, self.gradients), before="dtensor")
        self.extra_tensors.take_baseline(self.recorder.state())
        if self.options.portable_dropout and (layers := uncovered_dropout(self.host.model)):
            self.messages.warn(
                f"portable_dropout cannot reach the dropout inside {', '.join(layers)}, whose masks depend on the "
                "device. Set their dropout to 0, or apply nn.Dropout outside them."
            )

    def begin(self, foreign_checkpoint: Any = None, *, tentatively: bool = False) -> None:
        """Starts a run that is no resume. With `tentatively`, its ledger file is created only at the first batch."""
        self.seeding.read_again()
        if self.seeding.seems_unseeded:
            self.messages.warn(
                "there seems to be no seed, so a new run will not repeat this one. A resume will differ too if the "
                "script draws something that no checkpoint holds, such as a random split of the data. "
                f"{self.host.phrases.seeding} before you build the model."
            )
        self.split_rngs_by_rank()
        self.ledger.open(self.position.batches, self.header(), later=tentatively)
        if foreign_checkpoint:
            self.ledger.compare_nothing(
                f"the {named(foreign_checkpoint)} was saved without lightning_det, so it has no generators or data "
                "position and this resume is not exact. Resumes from later checkpoints will be"
            )
            self.ledger.agree()

    # A resume.

    def load(self, entry: Entry, path: Any = None) -> Resume:
        self._validation_change = entry.get("validation_change")
        self.resume = Resume(self, entry, path)
        return self.resume

    def restore(self, confirm_data: ConfirmData | None = None) -> None:
        """Called on all ranks, right before the interrupted part of the loop goes on."""
        assert self.resume
        self.user_state.watch.start()
        self._late_data = self.resume.restore(confirm_data or self.data.confirm)
        self.resume = None
        self.ledger.agree()
        for observer in self.observers:
            observer.on_restored()

    def confirm_late_data(self, confirm_data: ConfirmData) -> None:
        """Called on all ranks by a host that is given a loader only after `restore`."""
        data = confirm_data(thorough=not self.ledger.has_reference)
        evidence = self.reporting.evidence
        for changes in self.ranks.exchange(self._late_data.environment_changes() if self._late_data else []):
            evidence.add_environment_changes(changes)
        if self._late_data and not evidence.environment_changes:
            self._late_data.judge(data)
        self.ledger.agree()

    def leave_unrestored(self, *, wants_steps: bool) -> None:
        """For a resume with no training batch. With `wants_steps`, recorded steps after it are a difference."""
        assert self.resume
        evidence = self.reporting.evidence
        evidence.only_loads = True
        place = place_of(self.resume.entry, self.ranks.rank)
        if wants_steps and place and not self.resume.new_branch:
            evidence.expects_differences = True  # the program may have meant only to load
            self.ledger.compare_empty_data(place, self.resume.path)

    # Training.

    def batches(self, loader: Any, epoch: int, slot: Slot = TRAIN) -> Iterator[Any]:
        """One pass over a training loader, from the restored position on. It restores a resume that is due."""
        self.data.give(slot, loader)
        self.user_state.watch.start()
        if self.resume:
            self.restore()
        self.rngs.watch()
        for batch in self.data.batches(slot, epoch):
            self.before_batch()
            yield batch
        self.ledger.compare_end_of_data(self.position.when(self.position.batches - 1, EPOCH_END))

    def before_batch(self, all_ranks_come: Callable[[], bool] = lambda: True) -> None:
        """For a host that iterates its loaders itself."""
        if not self._has_begun_batches:
            self._has_begun_batches = True
            self.fix_order_of_sums()
            self.ledger.start_writing()
            self._check_paths()
            if not self.position.batches:
                self.user_state.first_steps.before_run()
        self.marks.forget_stop()
        if self.ranks.size > 1 and self.position.batches % _BATCHES_BETWEEN_AGREEMENTS == 0 and all_ranks_come():
            self.ledger.agree()
        for observer in self.observers:
            observer.on_batch_due()

    def fix_order_of_sums(self) -> None:
        """Called on all ranks, as late as can be: DDP takes only one hook, and the user may register theirs."""
        if self._has_fixed_sums:
            return
        self._has_fixed_sums = True
        for model in self.host.ddp_models():
            if summation := self.host.fix_order_of_sums(model):
                self.closing.callback(summation.close)
            if limit := limit_of_hook(model):
                self.reporting.name_limit(*limit)

    def _check_paths(self) -> None:
        self.tracked.check()
        if names := [name for name in self.tensors.parameters()[0] if name in self.options.ignore]:
            raise ValueError(
                f"ignore names the parameter {names[0]!r}, but takes only batch fields, metrics, buffers "
                'and attributes. For a deliberate change, pass branch="a-new-name".'
            )

    @contextmanager
    def step(self, batch: Any) -> Iterator[Steps]:
        """Records one step and compares it. The host's position must count the batch as begun."""
        self.steps.begin()
        self.steps.take_batch(batch)
        yield self.steps
        self.steps.end()

    @contextmanager
    def validating(self, occasion: str = "") -> Iterator[None]:
        """Draws within it leave training's alone. `occasion` tells validations apart that follow the same batch."""
        if self._validation_change:
            self.ledger.ignore_metrics(self._validation_change)
        with self.validations.running(occasion):
            yield

    # A save.

    @contextmanager
    def rngs_preserved(self) -> Iterator[None]:
        """Around a save, whose hooks must draw nothing from the run."""
        with preserved([*self.rngs.globals.values(), *self.data.slots.keyed_rngs()]):
            yield

    def entry(self, point: Point | None = None, *, whole_on_each_rank: bool = False) -> Entry:
        """This package's entry for a checkpoint that is saved at `point`. Called on all ranks."""
        point = point or self.position.present()
        if self.resume:
            point = replace(point, flaw="it was saved while an earlier checkpoint was still being restored")
        return make_entry(self, point, self.writer, whole_on_each_rank=whole_on_each_rank)

    def warn_of_unsaved(self, entry: Entry, stored_by_user: Any) -> None:
        """Called after a save. `stored_by_user` is what the user's own code has put into the checkpoint."""
        own = entry["ranks"][0] if self.ranks.rank == 0 else None
        if own and (text := self._unsaved_warning.after_save(own["now"]["user_state"], stored_by_user)):
            self.messages.warn(text)

    # The end.

    def finish(self) -> None:
        """Called on all ranks after a run that raised nothing."""
        self.ledger.start_writing()
        if self._has_begun_batches:
            self.steps.take_ending(self.host.other_models())
            for path in self.ignored.unmatched(self.user_state.watch.ignored().found):
                self.messages.warn(
                    f"ignore names {path!r}, but this run had no such batch field, metric, buffer or attribute. "
                    "Give the name as a divergence's message has it."
                )
        self.ledger.agree(final=True)
        self.marks.mark_end(self.position.end())

    def close(self) -> None:
        """Also after an exception, when the other ranks cannot be asked."""
        # These run from the bottom up, each even if another raises. What was added earlier runs last, since the
        # gradients' sum may have to wait for the other ranks.
        with self.closing as closing:
            closing.callback(forget_classes)
            closing.callback(self.seeding.close)
            closing.callback(self.ledger.close)
            closing.callback(self.data.close)
            closing.callback(self.marks.keep_rngs)
            closing.callback(self.gradients.close)
            closing.callback(self.stops.release)
