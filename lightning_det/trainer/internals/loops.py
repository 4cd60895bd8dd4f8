"""Follows Lightning's loops through their phases, and does the tasks that `phases.py` lists for a resume.

Each override calls Lightning's own method. A resume only passes over the parts that had already run.
"""

from contextlib import closing
from copy import deepcopy
from typing import Any

from lightning_det.data.loader import TRAIN
from lightning_det.ledger.partitions import inner_optimizer
from lightning_det.ledger.record import EPOCH_END
from lightning_det.trainer.fit import Fit
from lightning_det.trainer.internals.fit_mixin import FitMixin
from lightning_det.trainer.internals.signals import DeferringSignalConnector
from lightning_det.trainer.internals.validation_loop import ValidationLoop
from lightning_det.trainer.listeners import named_callbacks
from lightning_det.trainer.phases import Phase, Task


class FitLoop(FitMixin):
    def run(self) -> None:
        fit = self._det
        if not fit.has_its_callback():  # the Tuner tries things out with callbacks of its own
            fit.loading.drop_loaders()
            with fit.patches.lifted():
                self.run()  # Lightning's own, since the loop has its own class back in this block
            return
        try:
            lightnings_counters = deepcopy(self.state_dict())
            fit.prepare()
            with fit.preemption.around_training():
                super().run()
            if fit.todo:
                self._det_finish_skipped(lightnings_counters)
            fit.run.finish()
            if fit.autoresume:
                fit.autoresume.finish()
        finally:
            fit.share_report()

    @property
    def skip(self) -> bool:
        """A resume that Lightning would skip calls no training hook. Some programs load their weights by one."""
        if not self._det.todo:
            return super().skip
        return self.trainer.limit_train_batches == 0 or self.max_batches == 0 or self._det.position.resumes_at_end()

    def _det_finish_skipped(self, lightnings_counters: dict[str, Any]) -> None:
        fit = self._det
        if self.trainer.limit_train_batches == 0:
            fit.skip_without_data(wants_steps=False)
        elif self.max_batches == 0:
            fit.skip_without_data(wants_steps=not fit.position.resumes_at_end())
        else:
            fit.skip_finished()
        fit.todo.clear()
        self.load_state_dict(lightnings_counters)
        _ = self.done  # Lightning says here why the fit stops, and settles `current_epoch`

    @property
    def done(self) -> bool:
        is_within_max_epochs = not 0 <= self.max_epochs <= self.trainer.current_epoch
        return not (self._det.todo.is_inside_epoch and is_within_max_epochs) and super().done

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            with self._det.loading.requesting(TRAIN):
                super().setup_data()

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this between building its combined loader and iterating it."""
        if not self._det.todo:
            super()._load_combined_loader_states()
        self._det.loading.attach(TRAIN)

    def on_run_start(self) -> None:
        fit = self._det
        fit.position.phase = Phase.TRAIN_START
        if Task.RESTORE in fit.todo:
            self._det_resume()
        else:
            fit.begin()
            super().on_run_start()
            fit.run.user_state.watch.start()
        fit.position.phase = Phase.BETWEEN_EPOCHS

    def _det_resume(self) -> None:
        """`on_train_start` sets things up, so it runs in every process. What it draws or resets is then restored."""
        fit = self._det
        hooks = fit.hooks
        todo = fit.todo
        due = hooks.names(Phase.TRAIN_START.value, todo.pending) if Task.TRAIN_START_HOOKS in todo else []
        fit.loading.repeat_validation_request()
        with hooks.muted(Phase.TRAIN_START.value, due), fit.position.at_epoch(fit.position.epoch_of_train_start()):
            super().on_run_start()
        fit.run.user_state.watch.start()
        if todo.is_inside_epoch:
            with hooks.only(Phase.EPOCH_START.value, ()):
                super().on_advance_start()  # tells the samplers their epoch
            hooks.call(Phase.EPOCH_START.value, named_callbacks(self.trainer, "ProgressBar"))
        fit.restore()
        todo.take(Task.RESTORE)
        if todo.take(Task.TRAIN_START_HOOKS):
            hooks.call(Phase.TRAIN_START.value, due)

    def on_advance_start(self) -> None:
        fit = self._det
        if fit.todo and Task.EPOCH_START_HOOKS not in fit.todo:  # the epoch had started before the save
            return
        self.setup_data()
        fit.position.phase = Phase.EPOCH_START
        if fit.todo.take(Task.EPOCH_START_HOOKS):
            fit.hooks.call(Phase.EPOCH_START.value, fit.todo.pending)
            self.epoch_progress.increment_started()
        else:
            super().on_advance_start()
        fit.run.rngs.watch()

    def advance(self) -> None:
        if Task.EPOCH_END_HOOKS not in self._det.todo:
            super().advance()

    def on_advance_end(self) -> None:
        fit = self._det
        fit.preemption.end_steps()
        pending = fit.todo.pending if Task.EPOCH_END_HOOKS in fit.todo else None
        if not fit.todo:
            self._det_end_batches()
        fit.todo.clear()
        fit.position.phase = Phase.EPOCH_END
        with fit.hooks.only(Phase.EPOCH_END.value, pending), fit.preemption.deferred():
            super().on_advance_end()
        fit.position.phase = Phase.BETWEEN_EPOCHS
        fit.preemption.after_epoch()

    def _det_end_batches(self) -> None:
        fit = self._det
        run = fit.run
        position = fit.position
        has_batches_left = position.epoch_has_batches_left(position.phase)
        if has_batches_left and not position.has_steps_left():
            run.marks.mark_stop(position.for_mark())
        run.steps.take_epoch_end()
        if not run.marks.is_stopping:
            run.ledger.compare_end_of_data(position.when(position.batches - 1, EPOCH_END))
        if not has_batches_left:
            fit.loading.end_training_epoch()

    def on_run_end(self) -> None:
        fit = self._det
        fit.todo.clear()
        fit.preemption.before_train_end()
        fit.run.ledger.agree()
        fit.run.marks.mark_stop(fit.position.for_mark())
        fit.position.phase = Phase.TRAIN_END
        super().on_run_end()


class EpochLoop(FitMixin):
    def reset(self) -> None:
        if not self._det.todo:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        fit = self._det
        with fit.loading.idle():
            super().on_run_start(data_fetcher)
        if fit.todo.take(Task.REOPEN_EPOCH):
            self._det_reopen_epoch(data_fetcher)
        else:
            fit.loading.start_training_epoch(data_fetcher)
        if self.restarting:  # from a checkpoint that Lightning resumes in its own way
            data_fetcher.fetched += self.batch_progress.current.ready
        fit.position.phase = Phase.BETWEEN_BATCHES
        if fit.todo.take(Task.AFTER_BATCH):
            self.on_advance_end(data_fetcher)

    def _det_reopen_epoch(self, data_fetcher: Any) -> None:
        fit = self._det
        needs_batch = fit.batch_end.needs_batch
        if needs_batch:
            fit.loading.start_training_epoch(data_fetcher)
            fit.loading.begin_batch()
            fit.batch_end.load_batch(data_fetcher)
        if fit.todo.take(Task.BATCH_END_HOOKS):
            fit.position.phase = Phase.BATCH_END
            fit.batch_end.call_hooks(fit.todo.pending)
            self.trainer._logger_connector.on_batch_end()
            self.batch_progress.increment_completed()
            self.trainer._logger_connector.update_train_step_metrics()
        if not needs_batch and fit.position.epoch_has_batches_left(fit.todo.phase):
            fit.loading.start_training_epoch(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """`Preemption` has just asked the ranks."""

    def advance(self, data_fetcher: Any) -> None:
        fit = self._det
        fit.run.before_batch()
        if not fit.todo:
            fit.preemption.before_batch()
        fit.loading.begin_batch()
        if fit.transfer.may_draw:
            fit.transfer.begin_batch()
        fit.position.begin_batch()
        with fit.batch_end.until_batch_ends as muting:
            if Task.BATCH_START_HOOKS in fit.todo:
                muting.enter_context(fit.hooks.only(Phase.BATCH_START.value, ()))
            super().advance(data_fetcher)
        fit.batch_end.arguments = ()
        fit.position.phase = Phase.STEP_DONE
        fit.run.steps.end()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return Task.VALIDATION_END_HOOKS in self._det.todo or super()._should_check_val_fx(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        fit = self._det
        fit.position.phase = Phase.STEP_DONE
        if not fit.todo and self._det_validates_only_to_stop(data_fetcher):
            fit.run.marks.mark_stop(fit.position.for_mark())
        with fit.preemption.deferred():
            super().on_advance_end(data_fetcher)
        fit.position.phase = Phase.BETWEEN_BATCHES

    def _det_validates_only_to_stop(self, data_fetcher: Any) -> bool:
        """Stopping adds a validation that the whole run would not have had."""
        trainer = self.trainer
        if not (trainer.should_stop and trainer.fit_loop._can_stop_early):
            return False
        trainer.should_stop = False
        is_due_anyway = self._should_check_val_fx(data_fetcher)
        trainer.should_stop = True
        return not is_due_anyway


class Optimization(FitMixin):
    """For both the automatic and the manual loop, whose last argument holds the batch."""

    def run(self, *arguments: Any) -> Any:
        fit = self._det
        steps = fit.run.steps
        fit_loop = self.trainer.fit_loop
        is_given_batch = "batch" in arguments[-1]  # or the step pulls it from `dataloader_iter`
        batch = arguments[-1].get("batch")
        batch_idx = fit.position.batch_idx
        if fit.todo.take(Task.BATCH_START_HOOKS):
            fit.batch_end.until_batch_ends.close()
            fit.transfer.return_to_save()
            fit.hooks.call(Phase.BATCH_START.value, fit.todo.pending, batch, batch_idx)
        fit.position.phase = Phase.STEP
        steps.begin()
        if is_given_batch:
            steps.take_batch(batch)
        output = super().run(*arguments)
        if not is_given_batch:
            batch = fit_loop._data_fetcher._batch
            batch_idx = fit_loop._data_fetcher._batch_idx
            steps.take_batch(batch)
        is_manual = not self.trainer.lightning_module.automatic_optimization
        steps.take_output(output.get("loss"), is_new_loss=is_manual, ran_backward=not fit_loop._skip_backward)
        fit.batch_end.arguments = output, batch, batch_idx
        fit.position.phase = Phase.BATCH_END
        return output


class Precision(FitMixin):
    def main_params(self, optimizer: Any) -> Any:
        """Clipping adds up the norms in this order."""
        return iter(self._det.run.tensors.in_order(list(super().main_params(optimizer))))

    def _clip_gradients(self, model: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
        """The gradients are hashed after all hooks, and before clipping spreads one difference over all of them."""
        if not inner_optimizer(optimizer):
            self._det.run.steps.take_gradients(optimizer)
        super()._clip_gradients(model, optimizer, *arguments, **options)


class CheckpointConnector(FitMixin):
    def resume_start(self, checkpoint_path: Any = None, *arguments: Any, **options: Any) -> None:
        """The job's own save holds whatever objects the script has put into it."""
        autoresume = self._det.autoresume
        if autoresume and (own := autoresume.choose_checkpoint()):
            checkpoint_path = own
            options |= {"weights_only": False} if "weights_only" in options else {}
        super().resume_start(checkpoint_path, *arguments, **options)

    def restore_model(self) -> None:
        """Lightning converts the module only after loading it, which would round float64 weights to float32."""
        if self._loaded_checkpoint and self.trainer.precision == "64-true":
            self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)
        super().restore_model()

    def restore_optimizers_and_schedulers(self) -> None:
        self._det.match_by_name(self._loaded_checkpoint)
        super().restore_optimizers_and_schedulers()

    def dump_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        with self._det.hooks.saving():
            checkpoint = super().dump_checkpoint(*arguments, **options)
        self._det.complete(checkpoint)
        return checkpoint


class Trainer(FitMixin):
    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, *arguments: Any, **options: Any) -> None:
        fit = self._det
        preemption = fit.preemption
        if fit.run.is_cut_off and not fit.run.reporting.raised and not preemption.saves_after_error.allows_save():
            return
        with (
            preemption.steps.saving(weights_only=bool(weights_only)),
            preemption.validation.own_buffers(),
            fit.around_save(weights_only=bool(weights_only)) as is_allowed,
        ):
            if is_allowed:
                super().save_checkpoint(filepath, weights_only, *arguments, **options)

    def _run_sanity_check(self) -> None:
        if self._det.run.resume:
            self._det.loading.repeat_sanity_request()
        else:
            super()._run_sanity_check()

    def _teardown(self) -> None:
        fit = self._det
        try:
            with closing(fit):
                fit.preemption.close()
        finally:
            self._teardown()  # Lightning's own, now that the fit has taken its overrides off


def follow_loops(fit: Fit) -> None:
    trainer = fit.trainer
    epoch_loop = trainer.fit_loop.epoch_loop
    apply = fit.patches.apply
    apply("trainer", trainer, Trainer, fit)
    apply("fit", trainer.fit_loop, FitLoop, fit)
    apply("epoch", epoch_loop, EpochLoop, fit)
    apply("automatic", epoch_loop.automatic_optimization, Optimization, fit)
    apply("manual", epoch_loop.manual_optimization, Optimization, fit)
    apply("validation", epoch_loop.val_loop, ValidationLoop, fit)
    apply("precision", trainer.precision_plugin, Precision, fit)
    apply("checkpoints", trainer._checkpoint_connector, CheckpointConnector, fit)
    apply("signals", trainer._signal_connector, DeferringSignalConnector, fit.preemption)
