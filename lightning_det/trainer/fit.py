"""One call of `Trainer.fit` on one rank: a core `Run`, with the state that only Lightning has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_det.autoresume.settings import settings_of
from lightning_det.core.entry import ENTRY_KEY, Entry, entry_in
from lightning_det.core.options import Options
from lightning_det.core.run import Run
from lightning_det.ledger.store import DEFAULT_FOLDER
from lightning_det.ranks.reductions import sums_in_fixed_order
from lightning_det.state.extra_tensors import undo_optimizer_casts
from lightning_det.state.pruning import Pruning
from lightning_det.state.user.sharing import with_users_tensors
from lightning_det.trainer.host import TrainerHost
from lightning_det.trainer.internals import callbacks
from lightning_det.trainer.internals.autoresume import Autoresume, is_resumable
from lightning_det.trainer.internals.batch_end import BatchEnd
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.internals.loading import Loading
from lightning_det.trainer.internals.logged import LoggedValues, ValidationLogging
from lightning_det.trainer.internals.patches import Patches
from lightning_det.trainer.internals.position import FitPosition, ValidationCounts, validates_by_time
from lightning_det.trainer.internals.signals import Preemption
from lightning_det.trainer.listeners import callbacks_of
from lightning_det.trainer.namespaces import is_a
from lightning_det.trainer.phases import Phase
from lightning_det.trainer.shared_report import SharedReport
from lightning_det.trainer.stored import users_parts
from lightning_det.trainer.transfer import BatchTransfer

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer


class Fit:
    def __init__(self, trainer: "Trainer", callback: object, options: Options, reports: list[SharedReport]) -> None:
        self.trainer = trainer
        self.patches = Patches()
        self.hooks = Hooks(trainer)
        self.position = FitPosition(trainer, self.hooks)
        self.todo = self.position.todo
        self.host = TrainerHost(trainer, self.position)
        settings = settings_of(options)
        settings = settings if settings and is_resumable(trainer, settings) else None
        if settings and not options.ledger_dir:
            options = replace(options, ledger_dir=settings.folder.path / DEFAULT_FOLDER)
        self.run = Run(self.host, options)
        self.autoresume = Autoresume(trainer, self.run, self.position, self.patches, settings) if settings else None
        self.loading = Loading(trainer, self.run, self.position, self.patches)
        self.preemption = Preemption(trainer, self.run, self.position, self.hooks, self.autoresume)
        self.logged = LoggedValues(trainer)
        self.validation_logging = ValidationLogging(trainer)
        self.transfer = BatchTransfer(trainer, self.run, self.todo)
        self.batch_end = BatchEnd(trainer, self.run, self.position, self.hooks, self.transfer)
        self._add_components()
        self._callback = callback
        self._reports = reports
        self._foreign_checkpoint: Any = None
        self._stored_optimizers: list[Any] = []
        self._has_model = False
        self._has_saved = False
        self._skipped_entry: Entry | None = None
        self._until_training = ExitStack()
        for shared in reports:
            shared.report = self.run.report
        if is_a(trainer.strategy, "strategies.DDPStrategy") and not self.host.is_sharded:
            self.run.closing.enter_context(sums_in_fixed_order())

    def _add_components(self) -> None:
        trainer = self.trainer
        add = self.run.components.add
        add("validated", ValidationCounts(trainer), before="tracked")
        add("rewind", callbacks.CallbackStates(trainer, self.run, self.todo, self.position.at_epoch), before="tracked")
        add("checkpointers", callbacks.Checkpointers(trainer, self.hooks), before="tracked", from_marks=False)
        add("pruning", Pruning(self.run.tensors, partial(callbacks.repeat_lottery_reset, trainer)), before="tracked")
        add("logged", self.logged, before="dtensor")
        add("validation_logging", self.validation_logging, before="dtensor")
        if self.host.deepspeed:
            add("deepspeed", self.host.deepspeed, before="dtensor")
        add("generators_before_batch", self.transfer, before="data")
        add("batch_end", self.batch_end, before="data")
        add("data", self.loading)

    def has_its_callback(self) -> bool:
        return any(callback is self._callback for callback in callbacks_of(self.trainer))

    def model_is_ready(self) -> None:
        self._has_model = True
        if self.autoresume:
            self.autoresume.model_is_ready()
        self.run.model_is_ready()

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Called when Lightning has read a checkpoint, which may be before the model is on its device."""
        path = self.trainer.ckpt_path
        entry = entry_in(checkpoint, path)
        if not entry:
            if not self._has_saved:  # a checkpoint that this fit has saved itself, as a finder does, is not foreign
                self._foreign_checkpoint = path or "that was loaded"
            return
        if entry["writer"] == self.run.writer:  # the Tuner goes back to its own checkpoint
            return
        seeds = self.run.seeding.seeds
        resume = self.run.load(entry, path)
        self.loading.expect(resume.snapshot, seed_changed=self.run.seeding.seeds != seeds)
        if resume.own["environment"]["precision"] == self.trainer.precision:
            self._stored_optimizers = checkpoint.get("optimizer_states", [])
        batch_sizes = checkpoint[ENTRY_KEY].get("batch_sizes", {})
        self._until_training.enter_context(callbacks.keep_tuned_values(self.trainer, self.hooks, batch_sizes))

    def match_by_name(self, checkpoint: dict[str, Any]) -> None:
        """Called before Lightning loads the optimizers and schedulers by position. Sharded strategies go by name."""
        if not self.run.resume:
            return
        order = self.run.order
        order.adopt(self.run.resume.snapshot)
        if not self.host.is_sharded:
            order.rearrange(checkpoint.get("optimizer_states", []))
            states = checkpoint.get("lr_schedulers", [])
            for number, config in enumerate(self.trainer.lr_scheduler_configs[: len(states)]):
                states[number] = order.for_scheduler(config.scheduler, states[number])

    def prepare(self) -> None:
        """Called when Lightning has restored all that it restores."""
        run = self.run
        self._until_training.close()
        if not self.trainer.lightning_module.automatic_optimization:
            run.gradients.watch_optimizers()
        if self.host.deepspeed:
            self.host.deepspeed.watch_gradients(run.steps.take_gradients, run.closing)
        self.transfer.prepare()
        if validates_by_time(self.trainer):
            cause = "val_check_interval is a time, so validations fall on other steps"
            run.reporting.name_limit(cause, "Give it in batches.")
        if run.resume:
            run.resume.go_to_position()
        elif not self._foreign_checkpoint:
            self.position.switch_off_restart_logic()

    def begin(self) -> None:
        self.run.begin(self._foreign_checkpoint)

    def restore(self) -> None:
        assert self.run.resume
        undo_optimizer_casts(self.trainer.optimizers, self._stored_optimizers)
        self._stored_optimizers = []
        if self.run.resume.has_new_seed:  # the new seed must spare the rngs of streams, those of validation too
            self.loading.attach_validation()
        self.run.restore(self.loading.confirm)

    def skip_finished(self) -> None:
        """For a resume with no step left. The state is restored and compared, but no hook that was due is called."""
        resume = self.run.resume
        assert resume
        self._skipped_entry = resume.entry
        resume.snapshot = resume.own["now"]
        self.run.reporting.evidence.skipped_hooks = Phase(resume.snapshot["position"]["phase"]) is not Phase.TRAIN_END
        self.restore()

    def skip_without_data(self, *, wants_steps: bool) -> None:
        """For a resume with no training batch. The module stays as Lightning has loaded it."""
        assert self.run.resume
        self._skipped_entry = self.run.resume.entry
        self.run.leave_unrestored(wants_steps=wants_steps)

    @contextmanager
    def around_save(self, *, weights_only: bool) -> Iterator[bool]:
        """Yields whether the checkpoint may be written."""
        run = self.run
        if run.reporting.raised:
            yield False
            return
        if not weights_only:
            if self.batch_end.finish_before_saving():
                run.steps.end()
        elif not run.is_cut_off:
            run.ledger.agree()
        with run.rngs_preserved():
            yield True

    def save(self, trainer: "Trainer", module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        """A save before the optimizers exist, or of another model than was fitted, gets no entry."""
        self._has_saved = True
        if trainer is self.trainer and module is self.host.model and self._has_model:
            checkpoint[ENTRY_KEY] = {"batch_sizes": callbacks.tuned_batch_sizes(trainer), **self._entry()}

    def _entry(self) -> Entry:
        """A fit that has yet to restore, or that was skipped, stands where the checkpoint that it loaded did."""
        run = self.run
        if run.resume and self.position.phase is Phase.TRAIN_START:
            return run.resume.entry
        entry = run.entry(self.batch_end.with_pending_hooks(self.position.present()))
        if self._skipped_entry and not run.marks.was_edited(run.recorder.state().digests()):
            return self._skipped_entry
        return entry

    def complete(self, checkpoint: dict[str, Any]) -> None:
        """Called once all the user's hooks have added to the checkpoint."""
        entry = checkpoint.get(ENTRY_KEY)
        if entry and self.trainer.is_global_zero and not self.run.resume:
            stored_by_user = users_parts(checkpoint)
            self.run.warn_of_unsaved(entry, stored_by_user)
            snapshot = entry["ranks"][0]["now"]
            snapshot["user_state"] = with_users_tensors(snapshot["user_state"], stored_by_user)

    def share_report(self) -> None:
        """Every rank posts an error, since any of them may exit first."""
        raised = self.run.reporting.raised
        if raised or self.trainer.local_rank == 0:
            for shared in self._reports:
                shared.post(raised)

    def close(self) -> None:
        self.patches.remove()
        if self.autoresume:
            self.run.closing.callback(self.autoresume.saver.close)
        self.run.close()
