"""Leads each training step and validation from the recorder into the ledger."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.callback_models import digests_of_callback_models
from lightning_det.internals.hooks import CHECKPOINTERS
from lightning_det.internals.position import BATCH_END
from lightning_det.ledger.record import END, STEP, VALIDATION, When
from lightning_det.ledger.tensors import parameters_of
from lightning_det.resume.generators import renew_rnn_dropout

if TYPE_CHECKING:
    from lightning_det.run import Run


class Steps:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer, self._recorder = run, run.trainer, run.recorder
        self._recording: When | None = None
        self.muting = ExitStack()  # closed when the batch has ended

    def when(self, batch: int, moment: int = STEP) -> When:
        return When(batch, moment, self._trainer.global_step, self._trainer.current_epoch, self._run.position.batch_idx)

    def begin(self) -> None:
        renew_rnn_dropout(self._run.streams.globals)
        batch = self._run.position.batches - 1
        if self._run.ledger.wants(batch):
            self._recording = self.when(batch)
            self._recorder.begin_step()

    def take_batch(self, batch: Any) -> None:
        if self._recording:
            self._recorder.take_batch(batch)

    def take_loss(self, loss: torch.Tensor) -> None:
        if self._recording:
            self._recorder.take_loss(loss)

    def take_gradients(self, optimizer: Any) -> None:
        if self._recording:
            self._recorder.take_gradients(parameters_of(optimizer))

    def take_output(self, output: Mapping[str, Any]) -> None:
        if not self._recording:
            return
        recorder = self._recorder
        recorder.take_inputs()
        returned_by_hand = not self._trainer.lightning_module.automatic_optimization
        if (returned_by_hand or not recorder.has_taken("loss")) and isinstance(output.get("loss"), torch.Tensor):
            recorder.take_loss(output["loss"])
        if not recorder.has_taken("grad") and not self._trainer.fit_loop._skip_backward:
            recorder.take_gradients(self._run.gradients.unspent())

    def end(self) -> None:
        renew_rnn_dropout(self._run.streams.globals)
        if when := self._recording:
            self._recording = None
            self._run.ledger.add(when, self._recorder.end_step())
        self._run.ledger.poll()

    def end_before_saving(self) -> None:
        """The batch-end hooks cannot run after a resume, as their arguments are gone. So they run before the save."""
        hooks = self._run.hooks
        if running := hooks.current(BATCH_END):
            _, saver, arguments = running
            later = [
                name for name, other in hooks.after(BATCH_END, saver).items() if not isinstance(other, CHECKPOINTERS)
            ]
            hooks.call(BATCH_END, later, *arguments)
            self.muting.enter_context(hooks.muted(BATCH_END, later))
            self.end()

    def take_validation(self, metrics: Mapping[str, torch.Tensor]) -> None:
        if metrics:
            when = self.when(self._run.position.batches - 1, VALIDATION)
            self._run.ledger.add(when, self._recorder.metrics(metrics))
        self._run.ledger.poll()

    def take_ending(self) -> None:
        """The closing hooks may change the weights, and no step follows that would show it."""
        sample = self._recorder.ending(digests_of_callback_models(self._trainer))
        self._run.ledger.add(self.when(self._run.position.batches - 1, END), sample)
