"""One training loop of a Trainer on one rank: a core `Run`, driven from overrides of the Trainer's methods.

The overrides stand in the order of their calls. Each gets the method that it overrides as `stock`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from lightning_det.core.entry import Entry, any_rank_in, named
from lightning_det.core.messages import Messages
from lightning_det.core.observer import HookObserver
from lightning_det.core.options import Options
from lightning_det.core.run import Run
from lightning_det.data.accelerate import inner_loader
from lightning_det.hashing import fingerprint
from lightning_det.kernels import explain_refusal
from lightning_det.ledger.record import EPOCH_END
from lightning_det.ledger.report import Report
from lightning_det.objects.owners import is_from
from lightning_det.objects.shadowing import overriding, shadowed
from lightning_det.transformers.autoresume import Autoresume
from lightning_det.transformers.checkpoints import Checkpoints, why_not_exact
from lightning_det.transformers.folders import read_entry
from lightning_det.transformers.host import TransformersHost
from lightning_det.transformers.loading import Loading
from lightning_det.transformers.position import TrainerPosition
from lightning_det.transformers.stopping import Stopping, Terminated, terminate

if TYPE_CHECKING:
    from transformers import Trainer

Stock = Callable[..., Any]

_OWN_LOOP = (
    "this trainer's class has a training loop of its own, so nothing was saved or compared. "
    "Write that loop with DeterministicLoop."
)


class Training:
    # These exist once the Trainer has prepared its model.
    run: Run
    _host: TransformersHost
    _loading: Loading
    _checkpoints: Checkpoints
    _stopping: Stopping

    def __init__(
        self,
        trainer: "Trainer",
        options: Options,
        report: Report,
        observer: HookObserver,
        autoresume: Autoresume | None,
    ) -> None:
        self.checkpoint: str | None = None  # that was loaded
        self._observer = observer
        self._autoresume = autoresume
        self._trainer = trainer
        self._options = options
        self._report = report
        self._position = TrainerPosition(trainer)
        self._position.has_stopped_for_good = autoresume is not None and autoresume.saver.has_stopped_for_good
        self._until_end = ExitStack()
        self._entry: Entry | None = None  # to resume from
        self._inexact: str | None = None  # why a resume is left to the Trainer
        self._batches: Iterator[Any] = iter(())
        self._steps_per_epoch = 0
        self._is_in_step = False
        self._batches_in_step = 0  # those begun
        self._has_begun_epochs = False
        self._has_trained = False

    def run_loop(self, loop: Callable[[], Any]) -> Any:
        self._observer.on_setup()
        try:
            with self._until_end:
                self._override(
                    self._trainer,
                    _init_training_state=self._init_training_state,
                    _prepare_for_training=self._prepare_for_training,
                )
                output = loop()
                if not hasattr(self, "run"):
                    Messages(self._trainer.is_world_process_zero()).warn(_OWN_LOOP)
                    return output
                self.run.finish()
        except Terminated:
            terminate()
        except RuntimeError as error:
            explain_refusal(error)
            raise
        self._stopping.pass_on_late_signal()
        return output

    def _override(self, target: Any, **methods: Stock) -> None:
        self._until_end.enter_context(overriding(target, **methods))

    # The start.

    def _init_training_state(
        self, stock: Stock, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        """Gives the epoch to begin with, and its batches to skip. The Trainer's own count is wrong for streams."""
        start: tuple[int, int] = stock(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        self._steps_per_epoch = steps_per_epoch
        self._position.steps = self._trainer.state.global_step
        if not checkpoint:
            return start
        self.checkpoint = os.fspath(checkpoint)
        entry = read_entry(checkpoint)
        if reason := why_not_exact(self._trainer, entry):
            self._inexact = f"this resume from the {named(checkpoint)} is the Trainer's own, and not exact: {reason}"
            return start
        assert entry
        self._entry = entry
        return min(any_rank_in(entry)["now"]["position"]["epoch"], epochs - 1), 0

    def _prepare_for_training(self, stock: Stock, max_steps: int, loader: Any, checkpoint: Any) -> tuple[Any, Any]:
        model, loader = stock(max_steps, loader, checkpoint)
        self._build_run(loader)
        self._override_loop()
        run = self.run
        if self._entry:
            resume = run.load(self._entry, checkpoint)
            resume.match_optimizers_by_name()
            resume.go_to_position()
            self._override(self._trainer, _load_rng_state=lambda *_: None)
            self._entry = None
        return model, loader

    def _build_run(self, loader: Any) -> None:
        trainer = self._trainer
        self._host = TransformersHost(trainer, self._position, inner_loader(loader))
        run = Run(self._host, self._options, self._report)
        self.run = run
        self._until_end.callback(run.close)
        self._loading = Loading(trainer, run, self._position, loader)
        self._checkpoints = Checkpoints(trainer, run, self._host)
        self._stopping = Stopping(trainer, run, has_autoresume=self._autoresume is not None)
        run.components.add("data", self._loading)
        run.model_is_ready()
        if trainer.args.n_gpu > 1 or trainer.is_model_parallel:
            cause = "one process trains on several GPUs, and only the first one's generator is saved"
            run.reporting.name_limit(cause, "Start one process for each GPU, as torchrun does.")

    def _override_loop(self) -> None:
        trainer = self._trainer
        self._override(
            trainer,
            _run_epoch=self._run_epoch,
            get_batch_samples=self._get_batch_samples,
            training_step=self._training_step,
            _maybe_log_save_evaluate=self._maybe_log_save_evaluate,
            _evaluate=self._evaluate,
            _save_checkpoint=self._checkpoints.save,
            _finalize_training=self._finalize_training,
        )
        if hasattr(trainer, "get_resumed_dataloader"):  # `Loading` goes to the position
            self._override(trainer, get_resumed_dataloader=lambda _, dataloader, *__: dataloader)
        self._override(trainer.accelerator, backward=self._backward)
        self._override(
            trainer.callback_handler,
            on_train_begin=self._on_train_begin,
            on_epoch_begin=self._on_epoch_begin,
            on_save=self._checkpoints.on_save,
        )

    def _on_train_begin(self, stock: Stock, *arguments: Any, **options: Any) -> Any:
        control = stock(*arguments, **options)
        run = self.run
        run.user_state.watch.start()
        if not run.resume:
            run.begin()
        if self._inexact:
            run.ledger.compare_nothing(self._inexact)
            run.ledger.agree()
        if self._autoresume:
            self._autoresume.on_train_begin(run)
        run.observers.append(self._observer)
        self._observer.on_training_start()
        self._observer.on_training_data(run.data.slots[run.host.training_slot])
        return control

    # An epoch.

    def _on_epoch_begin(self, stock: Stock, *arguments: Any, **options: Any) -> Any:
        """Inside an epoch these hooks run again, since they may set up what no checkpoint holds.

        The restore then takes back what they have changed a second time.
        """
        run = self.run
        if not run.resume:
            return stock(*arguments, **options)
        if self._position.left != "steps":
            return self._trainer.control
        before = run.recorder.state().digests()
        with shadowed(self._trainer.state, epoch=self._position.epochs_at_begin):
            control = stock(*arguments, **options)
        if any(run.ranks.exchange(run.recorder.state().digests() != before)):
            self._checkpoints.load_again(run.resume.path)
        return control

    def _run_epoch(self, stock: Stock, **arguments: Any) -> None:
        position = self._position
        accumulated = self._trainer.args.gradient_accumulation_steps
        if self.run.resume:
            self._restore()
        else:
            skipped = 0 if self._has_begun_epochs else arguments["steps_trained_in_current_epoch"]
            position.begin_epoch(arguments["epoch"], skipped // accumulated)
            self._loading.begin_epoch()
            if skipped:
                self._loading.skip_as_the_trainer_would()
            self.run.rngs.watch()
        self._has_begun_epochs = True
        if position.left == "nothing":
            return
        # `_get_batch_samples` has the batches. The Trainer skips and iterates an empty loader, which draws nothing.
        arguments["train_dataloader"] = DataLoader[Any]([], generator=torch.Generator())  # type: ignore[arg-type]
        arguments["steps_trained_in_current_epoch"] = position.steps_in_epoch * accumulated
        with closing(self._loading.batches()) as self._batches:  # type: ignore[type-var]
            stock(**arguments)

    def _restore(self) -> None:
        position = self._position
        control = self._trainer.control
        self._loading.begin_epoch()
        self.run.restore(self._loading.confirm)
        if self._autoresume:
            self._autoresume.restore_totals()
        control.should_log = control.should_evaluate = control.should_save = False  # all were done before the save
        control.should_training_stop = position.is_at_limit or any(map(_has_run_out, self._host.callbacks().values()))
        if control.should_training_stop and position.left == "steps":
            self.run.marks.mark_stop(position.present())
            position.left = "end"
        control.should_epoch_stop = position.left == "end"

    # A step.

    def _get_batch_samples(self, stock: Stock, _: Iterator[Any], *arguments: Any) -> Any:
        batches, items = stock(self._batches, *arguments)
        if batches:
            self.run.before_batch()
            self._position.begin_step()
            self._observer.on_batch_start(batches)
            self.run.steps.begin()
            self._is_in_step = True
            self._has_trained = True
            self._batches_in_step = 0
        return batches, items

    def _training_step(self, stock: Stock, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        steps = self.run.steps
        self._batches_in_step += 1
        steps.take_batch(inputs)
        loss = stock(model, inputs, *arguments, **options)
        window = self._trainer.current_gradient_accumulation_steps  # by which the Trainer has divided the loss
        steps.take_output(loss * window if window > 1 else loss, is_new_loss=False, ran_backward=False)
        if self._trainer.accelerator.sync_gradients:  # before the clipping, which would spread a difference to all
            steps.take_gradients(self._host.optimizers()[0])
        return loss

    def pulls_of_batch(self) -> range:
        return self._loading.pulls_of(self._batches_in_step - 1)

    def _backward(self, stock: Stock, loss: torch.Tensor, **options: Any) -> Any:
        self.run.steps.take_loss(loss)
        return stock(loss, **options)

    def _maybe_log_save_evaluate(self, stock: Stock, *arguments: Any, **options: Any) -> None:
        """Called after the hooks that end a step, and after those that end an epoch."""
        was_in_step = self._is_in_step
        self._is_in_step = False
        if was_in_step:
            self.run.steps.end()
        if self._stopping.has_begun:
            self._stopping.after_further_step(can_go_on=self._is_next_step_plain())
        elif was_in_step:
            self._after_step(lambda: stock(*arguments, **options))
        else:
            self._after_epoch(lambda: stock(*arguments, **options))

    def _after_step(self, log_evaluate_and_save: Callable[[], None]) -> None:
        trainer = self._trainer
        position = self._position
        if self._has_epoch_ended():
            position.left = "end"
        with self._checkpoints.between_steps():
            log_evaluate_and_save()
            self._observer.on_batch_end()
            if self._stopping.is_due():
                if self._stopping.saves_to_output_dir and not self._checkpoints.has_saved_here:
                    trainer.control.should_save = True
                    log_evaluate_and_save()
                if self._autoresume:
                    self._autoresume.stop()
                self._stopping.begin(can_go_on=self._is_next_step_plain())
            elif self._autoresume and not trainer.control.should_training_stop:
                self._autoresume.after_step()
        if trainer.control.should_training_stop and position.left == "steps":
            self.run.marks.mark_stop(position.present())

    def _has_epoch_ended(self) -> bool:
        is_last_step = self._position.steps_in_epoch >= self._steps_per_epoch and not self._position.is_at_limit
        return is_last_step or self._loading.has_ended or self._trainer.control.should_epoch_stop

    def _is_next_step_plain(self) -> bool:
        """Whether one follows, with no evaluation, save or end before it."""
        control = self._trainer.control
        return not (
            control.should_evaluate or control.should_save or control.should_training_stop or self._has_epoch_ended()
        )

    def _after_epoch(self, log_evaluate_and_save: Callable[[], None]) -> None:
        position = self._position
        control = self._trainer.control
        if not (control.should_epoch_stop or self.run.marks.is_stopping):
            self.run.ledger.compare_end_of_data(position.when(position.steps - 1, EPOCH_END))
        position.left = "nothing"
        with self._checkpoints.between_steps():
            log_evaluate_and_save()

    # An evaluation.

    def _evaluate(self, stock: Stock, *arguments: Any, **options: Any) -> Any:
        if self.run.resume:  # `eval_on_start`, which the run has behind it
            return {}
        outputs: list[Any] = []

        def evaluation_loop(stock_loop: Stock, dataloader: Any, *arguments: Any, **options: Any) -> Any:
            with self._loading.evaluating(dataloader, len(outputs)):
                output = stock_loop(dataloader, *arguments, **options)
            outputs.append({name: fingerprint(value) for name, value in (output.metrics or {}).items()})
            return output

        is_recorded = self._has_begun_epochs and not self._is_evaluation_forced()
        with (
            self._checkpoints.inside_evaluation(),
            self.run.validating(self._position.left),
            overriding(self._trainer, evaluation_loop=evaluation_loop),
        ):
            self._observer.on_validation_start()
            metrics = stock(*arguments, **options)
            self._observer.on_validation_end()
        if is_recorded:
            digests = {name: digest for each in outputs for name, digest in each.items() if not name.endswith("_time")}
            self.run.steps.take_validation(digests, len(outputs))
        return metrics

    def _is_evaluation_forced(self) -> bool:
        """The Trainer evaluates after its last step in any case. A longer run does not, and is the same run."""
        state = self._trainer.state
        is_by_steps = self._trainer.args.eval_strategy == "steps"
        return self._position.is_at_limit and is_by_steps and state.global_step % state.eval_steps != 0

    # The end.

    def _finalize_training(self, stock: Stock, *arguments: Any, **options: Any) -> Any:
        if self._has_trained:
            self._observer.on_training_end()
        self._observer.on_run_end()
        if self._autoresume:
            return self._autoresume.finalize(stock, *arguments, **options)
        return stock(*arguments, **options)


def _has_run_out(callback: Any) -> bool:
    """Whether early stopping has ended the run. Any other request to stop, such as a time limit's, was for one job."""
    if not is_from(("transformers",), "EarlyStoppingCallback", callback):
        return False
    return callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
