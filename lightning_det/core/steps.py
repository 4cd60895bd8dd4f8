"""Leads each training step and validation from the recorder into the ledger, and shows it to the observers."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_det.core.parts import Parts
from lightning_det.core.user_values import UserValues
from lightning_det.ledger.record import END, EPOCH_END, STEP, VALIDATION, When
from lightning_det.ledger.recorder import Sample
from lightning_det.ledger.tensors import parameters_of


class Steps:
    """The methods stand in the order of their calls."""

    def __init__(self, run: Parts) -> None:
        self._run = run
        self._recorder = run.recorder
        self._lost_values = run.user_state.lost_values
        self._first_steps = run.user_state.first_steps
        self._user_values: UserValues | None = None
        self._is_in_step = False
        self._has_checked_coverage = False  # the first update shows what the optimizers train
        self._recording: When | None = None
        self._held: tuple[When, Sample] | None = None

    @property
    def user_values(self) -> UserValues:
        """Made on first use, so that a run whose script hands in no values spends nothing on them."""
        self._user_values = self._user_values or UserValues(self._run.ignored)
        return self._user_values

    def begin(self) -> None:
        run = self._run
        run.rngs.renew_rnn_dropout()
        self._is_in_step = True
        if self._lost_values.wants_digests:
            self._lost_values.begin_step()
        batch = run.position.batches - 1
        if run.ledger.wants(batch):
            self._recording = run.position.when(batch, STEP)
            self._recorder.begin_step()
        for observer in run.observers:
            observer.on_step_begun()

    def take_batch(self, batch: Any) -> None:
        if self._recording:
            self._recorder.take_batch(batch)
        for observer in self._run.observers:
            observer.on_batch(batch)

    def take_loss(self, loss: Any) -> None:
        if self._recording:
            self._recorder.take_loss(loss)
        for observer in self._run.observers:
            observer.on_loss(loss)

    def take_values(self, values: Mapping[str, Any]) -> None:
        if self._recording:
            self.user_values.take_of_step(values)

    def take_inputs(self) -> None:
        """For a host that may not be shown the loss: takes the generators and the rates, unless that is done."""
        if self._recording:
            self._recorder.take_inputs()

    def take_gradients(self, optimizer: Any) -> None:
        if self._recording:
            parameters = parameters_of(optimizer)
            self._recorder.take_gradients(parameters)
            if not self._has_checked_coverage:
                self._run.coverage.add_step(parameters)
        for observer in self._run.observers:
            observer.on_gradients(optimizer)

    def take_output(self, loss: Any, *, is_new_loss: bool, ran_backward: bool) -> None:
        """Takes what the step has not shown by now. `is_new_loss` says that no backward pass began at this loss."""
        recorder = self._recorder
        if self._recording:
            recorder.take_inputs()
            if (is_new_loss or not recorder.has_taken("loss")) and isinstance(loss, torch.Tensor):
                recorder.take_loss(loss)
            if ran_backward and not recorder.has_taken("grad"):
                recorder.take_gradients(self._run.gradients.unspent())
                recorder.pass_over_gradients(self._run.gradients.stand_ins())
        for observer in self._run.observers:
            observer.on_output(loss)

    def end(self) -> None:
        self.hold()
        self.commit(may_pile=True)

    def hold(self) -> None:
        """Takes the step's last fingerprints, for a host that cannot tell yet whether the step was whole."""
        self._run.rngs.renew_rnn_dropout()
        was_in_step = self._is_in_step
        self._is_in_step = False
        if was_in_step and self._first_steps.wants_steps:
            self._first_steps.after_step()
        if self._recording:
            if self._lost_values.wants_digests:
                self._recorder.take_unsaved(self._lost_values.digests_after_step())
            self._held = (self._recording, self._with_user_values(self._recorder.end_step()))
            self._recording = None
        if self._user_values:
            self._user_values.forget_metrics()

    def _with_user_values(self, sample: Sample) -> Sample:
        return self._user_values.added_to(sample) if self._user_values else sample

    def commit(self, *, may_pile: bool = False) -> None:
        """The held step was whole. With `may_pile`, a short one may be written with the next, or as the run closes."""
        run = self._run
        if self._held:
            when, sample = self._held
            self._held = None
            self._add(when, sample)
            if not self._has_checked_coverage and run.position.when(when.batch, STEP).step > when.step:
                self._has_checked_coverage = True
                run.ledger.check_coverage(run.coverage)
        run.ledger.poll(may_pile=may_pile)

    def drop(self) -> None:
        """The batch was not trained on."""
        self._is_in_step = False
        self._recording = None

    def take_validation(self, metrics: Mapping[str, torch.Tensor], batches: int) -> None:
        self._take_event(VALIDATION, self._recorder.validation(metrics, batches))

    def take_epoch_end(self) -> None:
        self._take_event(EPOCH_END, Sample())

    def _take_event(self, moment: int, sample: Sample) -> None:
        """An event that happens only because the run stops is not recorded, as a longer run does not have it."""
        if not self._run.marks.is_stopping:
            self._add(self._after_last_batch(moment), sample)
        self._run.ledger.poll()

    def take_ending(self, other_models: dict[str, int]) -> None:
        """The closing hooks may change the weights, and no step follows that would show it."""
        if not self._held:  # or a run that has the held step would find it missing from the record
            self._add(self._after_last_batch(END), self._with_user_values(self._recorder.ending(other_models)))

    def _after_last_batch(self, moment: int) -> When:
        position = self._run.position
        return position.when(position.batches - 1, moment)

    def _add(self, when: When, sample: Sample) -> None:
        self._run.ledger.add(when, sample)
        for observer in self._run.observers:
            observer.on_record(when, sample)
