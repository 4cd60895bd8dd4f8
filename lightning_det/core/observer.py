"""Lets a tool watch a run, as `check` and `replay` do."""

from typing import Any

from lightning_det.data.loader_group import LoaderGroup
from lightning_det.ledger.record import When
from lightning_det.ledger.recorder import Sample


class Observer:
    """Append one to `Run.observers`. The methods stand in the order of their calls, and each is optional."""

    def on_restored(self) -> None:
        """A resume has restored its state and compared it with the checkpoint's fingerprints."""

    def on_batch_due(self) -> None:
        """The next training batch is about to be loaded, or to be handed out if the host has it already."""

    def on_step_begun(self) -> None: ...

    def on_batch(self, batch: Any) -> None: ...

    def on_loss(self, loss: Any) -> None:
        """A backward pass begins at this loss."""

    def on_gradients(self, optimizer: Any) -> None:
        """The optimizer is about to use its gradients, or has just used them."""

    def on_output(self, loss: Any) -> None:
        """The user's step has returned this loss, or None."""

    def on_record(self, when: When, sample: Sample) -> None:
        """A step, a validation or an end goes into the ledger."""


class HookObserver(Observer):
    """Also sees the moments at which a host calls the user's hooks. The host calls these methods before those hooks."""

    def on_setup(self) -> None:
        """The ranks have started, and the `Run` does not exist yet."""

    def on_training_start(self) -> None:
        """The host has just added this observer to the run. A resume is restored only after this call."""

    def on_training_data(self, group: LoaderGroup) -> None:
        """The next training batches come from these loaders. A host without loaders never calls this."""

    def on_batch_start(self, batch: Any) -> None:
        """The host's position counts this batch as begun."""

    def on_batch_end(self) -> None:
        """The step is done, and a checkpoint may be saved."""

    def on_validation_start(self) -> None:
        """A trial validation before training, such as Lightning's sanity check, is not reported."""

    def on_validation_end(self) -> None: ...

    def on_training_end(self) -> None: ...

    def on_run_end(self) -> None:
        """Unlike `on_training_end`, this is also called after a run that had nothing to train."""
