"""What the commands' observers share: one rank's part of a job, and the notes that it hands back."""

from typing import Any, NoReturn

from lightning_det.core.observer import HookObserver
from lightning_det.core.run import Run
from lightning_det.diagnose.inside.host import CommandHost
from lightning_det.diagnose.job import Job, publish, wait_to_be_killed
from lightning_det.ledger.record import STEP, When


class Reporter(HookObserver):
    def __init__(self, job: Job, host: CommandHost) -> None:
        self._job = job
        self._host = host
        self._notes: dict[str, Any] = {}

    @property
    def _run(self) -> Run:
        return self._host.run

    def _now(self) -> When:
        """The host's counters as they stand."""
        position = self._run.position
        return position.when(position.batches - 1, STEP)

    def _show_progress(self, done: int, total: int, state: str) -> None:
        if self._run.ranks.rank == 0:
            publish(self._job.files.progress, [done, total, state])

    def _report(self) -> NoReturn:
        run = self._run
        self._notes |= {
            "ranks": run.ranks.size,
            "ckpt_path": self._host.resumed_from(),
            "warnings": sorted(run.messages.said),
            "ledger_failure": run.ledger.write_failure,
        }
        publish(self._job.files.notes(run.ranks.rank), self._notes)
        wait_to_be_killed()
