"""What `check`, `replay` and `golden` ask of a host, beyond what its `Run` can tell."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lightning_det.core.options import Options
from lightning_det.core.run import Run
from lightning_det.diagnose.job import Job


def options_under(job: Job, scripts_own: Options) -> Options:
    """A command records every step in a ledger of its own, and judges it itself."""
    kernels = job.kernels and scripts_own.kernels
    return replace(
        scripts_own,
        on_divergence="warn",
        ledger_dir=job.files.ledger,
        every_n_steps=1,
        kernels=kernels,
        autoresume=None,
        require=None,
    )


class CommandHost(Protocol):
    """The file that joins a host gives one to `observer_for`, and has the host call that observer."""

    why_no_resume: str | None  # set by a host for which `check` cannot save and resume the script

    @property
    def run(self) -> Run:
        """It exists only after the observer's `on_setup`."""

    def world_size(self) -> int:
        """The number of ranks, which is known before the run exists."""

    def resumed_from(self) -> str | None:
        """The path of the checkpoint that was loaded."""

    def batches_per_step(self) -> int:
        """The number of batches whose gradients are accumulated. The host divides each batch's loss by it."""

    def steps_left(self) -> float:
        """An estimate of the optimizer's remaining steps, or infinity where there is none."""

    def pulls_of_batch(self) -> range:
        """The numbers of the pulls from the training loaders that the present batch has used."""

    def step_function(self) -> Callable[..., Any]:
        """The user's function for one batch, in which the debugger stops."""

    def monitored_metrics(self) -> list[str]:
        """The metrics that decide when to stop, which checkpoint to keep or which learning rate to take."""

    def validation_metrics(self) -> Mapping[str, Any]:
        """The results of the validation that is ending."""

    def users_objects(self) -> dict[str, Any]:
        """The objects in which `check` looks for a cause, under the names that the user would write."""

    def own_prefixes(self) -> tuple[str, ...]:
        """How the attributes begin that the host, and not the user, sets on those objects."""

    def save_checkpoint(self, path: Path) -> None:
        """Called on all ranks, from the observer's `on_batch_end`, unless `why_no_resume` is set."""

    def close(self) -> None:
        """Closes the run, and waits until every checkpoint is written."""
