"""Joins a command to the script's `DeterministicLoop`. No other file of `diagnose/` imports that host."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_det.core.run import Run
from lightning_det.diagnose.inside.host import options_under
from lightning_det.diagnose.inside.observers import observer_for
from lightning_det.diagnose.inside.process import prepare_training
from lightning_det.diagnose.job import Job
from lightning_det.loop.control_flow import ControlFlow, before_each_loop
from lightning_det.loop.training import Training


def join(job: Job) -> None:
    """From now on, the first loop that the script enters does the job."""
    before_each_loop.append(partial(_observe, job))


def _observe(job: Job, flow: ControlFlow) -> None:
    prepare_training()
    flow.options = options_under(job, flow.options)
    loop = _ObservedLoop(flow)
    flow.observer = observer_for(job, loop)


class _ObservedLoop:
    """Implements `CommandHost`, which describes each method."""

    why_no_resume: str | None = (
        "only the script can save and load its loop, so no resume was tried. Each real one is verified as it runs."
    )

    def __init__(self, flow: ControlFlow) -> None:
        self._flow = flow

    @property
    def _training(self) -> Training:
        return self._flow.started()

    @property
    def run(self) -> Run:
        return self._training.run

    def world_size(self) -> int:
        return self._flow.ranks.size

    def resumed_from(self) -> str | None:
        return "the file that the script loads" if self.run.reporting.evidence.is_resume else None

    def batches_per_step(self) -> int:
        return 1

    def steps_left(self) -> float:
        return math.inf

    def pulls_of_batch(self) -> range:
        return self._training.loading.pulls_of_batch()

    def step_function(self) -> Callable[..., Any]:
        """The loop's body is no function, so the debugger stops in the first model's."""
        return self._flow.trained.models[0].forward

    def monitored_metrics(self) -> list[str]:
        return []

    def validation_metrics(self) -> Mapping[str, Any]:
        return {}

    def users_objects(self) -> dict[str, Any]:
        return {name or "model": root for name, root in self.run.host.roots().items()}

    def own_prefixes(self) -> tuple[str, ...]:
        return ()

    def save_checkpoint(self, path: Path) -> None:
        raise NotImplementedError(self.why_no_resume)

    def close(self) -> None:
        self.run.close()
