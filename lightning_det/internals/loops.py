"""Follows Lightning's loops through their phases, and makes a resume finish the phase that was interrupted.

Each override calls Lightning's own method. A resume only passes over the parts that had already run.
"""

from contextlib import nullcontext
from typing import Any

import torch

from lightning_det.internals import position as at
from lightning_det.internals.callbacks import PROGRESS_BARS, show_epoch_in_progress_bars
from lightning_det.internals.hooks import CHECKPOINTERS
from lightning_det.internals.loading import TRAIN, VAL
from lightning_det.internals.logged import validation_metrics
from lightning_det.internals.patches import Mixin
from lightning_det.internals.signals import DeferringSignalConnector


class FitLoop(Mixin):
    def run(self) -> None:
        run = self._det
        if not run.has_its_callback():  # the Tuner tries things out with callbacks of its own
            run.loading.drop_loaders()
            with run.patches.lifted():
                self.run()
            return
        try:
            self._run_to_the_end()
        finally:
            run.hand_back()

    def _run_to_the_end(self) -> None:
        run, position = self._det, self._det.position
        run.prepare()
        if position.resuming(at.TRAIN_END) and not position.has_steps_left():
            self.setup_data()
            run.resuming.restore()
        else:
            super().run()
        run.finish()

    @property
    def skip(self) -> bool:
        trainable = self.max_batches != 0 and self.trainer.limit_train_batches != 0
        return not (trainable and self._det.position.resumed) and super().skip

    @property
    def done(self) -> bool:
        within_max_epochs = not 0 <= self.max_epochs <= self.trainer.current_epoch
        return not (self._det.position.resuming(*at.INSIDE_EPOCH) and within_max_epochs) and super().done

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            loading = self._det.loading
            loading.forget(TRAIN)
            with loading.requesting(TRAIN), loading.idle():
                super().setup_data()

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this between building its combined loader and iterating it."""
        if not self._det.position.resumed:
            super()._load_combined_loader_states()
        self._det.loading.attach(TRAIN)

    def on_run_start(self) -> None:
        run, position = self._det, self._det.position
        position.phase = at.TRAIN_START
        if not position.resumed:
            run.begin()
            super().on_run_start()
        else:
            self._resume_run(position.resumed)
        position.phase = at.BETWEEN_EPOCHS

    def _resume_run(self, resumed: at.Point) -> None:
        """`on_train_start` sets things up, so it runs in every process. What it draws or resets is then restored."""
        run, hooks = self._det, self._det.hooks
        later = [] if resumed.phase != at.TRAIN_START else resumed.pending
        later = list(hooks.listeners(at.TRAIN_START)) if later is None else later
        run.loading.repeat_validation_request(run.resuming.snapshot["data"])
        with hooks.muted(at.TRAIN_START, later):
            super().on_run_start()
        if resumed.phase in at.INSIDE_EPOCH:
            counts = self.epoch_progress.state_dict()
            with hooks.only(at.EPOCH_START, ()):
                super().on_advance_start()  # tells the samplers their epoch
            self.epoch_progress.load_state_dict(counts)
            show_epoch_in_progress_bars(self.trainer, hooks)
        run.resuming.restore()
        if resumed.phase not in at.INSIDE_EPOCH:
            run.position.resumed = None
        hooks.call(at.TRAIN_START, later)

    def _watching(self, hook: str) -> Any:
        run = self._det
        listeners = run.hooks.listeners(hook).values()
        if all(isinstance(listener, (*PROGRESS_BARS, *CHECKPOINTERS)) for listener in listeners):
            return nullcontext()
        return run.attributes.watching(run.loading.stop_workers)

    def on_advance_start(self) -> None:
        run, position = self._det, self._det.position
        if position.resumed and position.resumed.phase != at.EPOCH_START:
            return
        self.setup_data()
        position.phase = at.EPOCH_START
        with self._watching(at.EPOCH_START):
            if resumed := position.resumed:
                position.resumed = None
                run.hooks.call(at.EPOCH_START, resumed.pending)
                self.epoch_progress.increment_started()
            else:
                super().on_advance_start()
        run.streams.watch()

    def advance(self) -> None:
        if not self._det.position.resuming(at.EPOCH_END):
            super().advance()

    def on_advance_end(self) -> None:
        run, position = self._det, self._det.position
        resumed, position.resumed = position.resumed, None
        if not resumed and position.epoch_has_batches_left(position.phase) and not position.has_steps_left():
            run.saving.note_stop()
        position.phase = at.EPOCH_END
        pending = resumed.pending if resumed else None
        with run.hooks.only(at.EPOCH_END, pending), self._watching(at.EPOCH_END), run.preemption.deferred():
            super().on_advance_end()
        position.phase = at.BETWEEN_EPOCHS
        run.preemption.act()

    def on_run_end(self) -> None:
        run = self._det
        run.position.resumed = None
        run.ledger.agree()
        run.saving.note_stop()
        run.position.phase = at.TRAIN_END
        super().on_run_end()


class EpochLoop(Mixin):
    def reset(self) -> None:
        if not self._det.position.resumed:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        run, position = self._det, self._det.position
        with run.loading.idle():
            super().on_run_start(data_fetcher)
        resumed = position.resumed
        if not resumed or position.epoch_has_batches_left(resumed.phase):
            run.loading.start_training_epoch(data_fetcher)
        if self.restarting:  # from a checkpoint that Lightning resumes in its own way
            data_fetcher.fetched += self.batch_progress.current.ready
        position.phase = at.BETWEEN_BATCHES
        if position.resuming(at.BATCH_END):
            self.trainer._logger_connector.on_batch_end()
            self.batch_progress.increment_completed()
            self.trainer._logger_connector.update_train_step_metrics()
        if not position.resuming(*at.ENDING_VALIDATION, at.BATCH_START):
            position.resumed = None
        if resumed and resumed.phase in (at.BATCH_END, at.STEP_DONE, *at.ENDING_VALIDATION):
            self.on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """`Preemption.act` has just done it."""

    def advance(self, data_fetcher: Any) -> None:
        run, position = self._det, self._det.position
        run.before_batch()
        position.phase, position.step_at_batch_start = at.BATCH_START, self.global_step
        with run.steps.muting:
            if position.resumed:
                run.steps.muting.enter_context(run.hooks.only(at.BATCH_START, ()))
            super().advance(data_fetcher)
        position.phase = at.STEP_DONE
        run.steps.end()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return bool(self._det.position.resuming(*at.ENDING_VALIDATION)) or super()._should_check_val_fx(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        run, trainer = self._det, self.trainer
        run.position.phase = at.STEP_DONE
        if trainer.should_stop and trainer.fit_loop._can_stop_early and not run.position.resumed:
            # Stopping adds a validation that the whole run would not have had.
            trainer.should_stop = False
            due_anyway, trainer.should_stop = self._should_check_val_fx(data_fetcher), True
            if not due_anyway:
                run.saving.note_stop()
        with run.preemption.deferred():
            super().on_advance_end(data_fetcher)
        run.position.phase = at.BETWEEN_BATCHES


class Optimization(Mixin):
    """For both the automatic and the manual loop, whose last argument holds the batch."""

    def run(self, *arguments: Any) -> Any:
        run, position, step_arguments = self._det, self._det.position, arguments[-1]
        if resumed := position.resumed:
            position.resumed = None
            run.steps.muting.close()
            run.streams.set_states(run.resuming.snapshot["generators"]["states"])
            run.hooks.call(at.BATCH_START, resumed.pending, step_arguments.get("batch"), position.batch_idx)
        position.phase = at.STEP
        run.steps.begin()
        if "batch" in step_arguments:
            run.steps.take_batch(step_arguments["batch"])
        output = super().run(*arguments)
        if "batch" not in step_arguments:  # the step has pulled it from `dataloader_iter`
            run.steps.take_batch(self.trainer.fit_loop._data_fetcher._batch)
        run.steps.take_output(output)
        position.phase = at.BATCH_END
        return output


class ValidationLoop(Mixin):
    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_val_dl:
            self._det.loading.forget(VAL)
            with self._det.loading.requesting(VAL):
                super().setup_data()

    def reset(self) -> None:
        with self._det.loading.starting_validation():
            super().reset()

    def run(self) -> Any:
        run, position = self._det, self._det.position
        resumed, position.resumed = position.resuming(*at.ENDING_VALIDATION), None
        if self.trainer.sanity_checking:
            run.streams.watch()
        else:
            if not resumed:
                run.preemption.act()
            run.saving.note_validation()
            position.phase = at.VALIDATION
        self.setup_data()
        with run.streams.forked(run.validation_key()):
            return self._finish(resumed) if resumed and not self.skip else super().run()

    def _finish(self, resumed: at.Point) -> None:
        logging, connector = self._det.resuming.snapshot["validation_logging"], self.trainer._logger_connector
        connector._first_loop_iter, connector._current_fx = logging["first_loop_iter"], logging["current_fx"]
        self._on_evaluation_model_eval()
        with self._det.hooks.only(resumed.phase, resumed.pending), torch.no_grad():
            if resumed.phase == at.VALIDATION_EPOCH_END:
                self.on_run_end()
            else:
                super()._on_evaluation_end()
                self._on_evaluation_model_train()

    def _evaluation_step(self, *arguments: Any) -> None:
        with self._det.preemption.deferred():
            super()._evaluation_step(*arguments)

    def _on_evaluation_end(self, *arguments: Any) -> None:
        if not self.trainer.sanity_checking:
            self._det.steps.take_validation(validation_metrics(self))
        super()._on_evaluation_end(*arguments)


class Precision(Mixin):
    def _clip_gradients(self, model: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
        """Every hook has had its say by now, and clipping would spread one difference over all gradients."""
        self._det.steps.take_gradients(optimizer)
        super()._clip_gradients(model, optimizer, *arguments, **options)


class CheckpointConnector(Mixin):
    def restore_model(self) -> None:
        """Lightning converts the module only after loading it, which would round float64 weights to float32."""
        if self._loaded_checkpoint and self.trainer.precision == "64-true":
            self.trainer.precision_plugin.convert_module(self.trainer.lightning_module)
        super().restore_model()


class Trainer(Mixin):
    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, *arguments: Any, **options: Any) -> None:
        with self._det.saving.around_save(weights_only=bool(weights_only)) as allowed:
            if allowed:
                super().save_checkpoint(filepath, weights_only, *arguments, **options)

    def _run_sanity_check(self) -> None:
        if not self._det.resuming.is_ahead:
            super()._run_sanity_check()

    def _teardown(self) -> None:
        try:
            self._det.close()
        finally:
            self._teardown()


def mixins_for(trainer: Any) -> dict[str, tuple[Any, type]]:
    epoch_loop = trainer.fit_loop.epoch_loop
    return {
        "trainer": (trainer, Trainer),
        "fit": (trainer.fit_loop, FitLoop),
        "epoch": (epoch_loop, EpochLoop),
        "automatic": (epoch_loop.automatic_optimization, Optimization),
        "manual": (epoch_loop.manual_optimization, Optimization),
        "validation": (epoch_loop.val_loop, ValidationLoop),
        "precision": (trainer.precision_plugin, Precision),
        "checkpoints": (trainer._checkpoint_connector, CheckpointConnector),
        "signals": (trainer._signal_connector, DeferringSignalConnector),
    }
