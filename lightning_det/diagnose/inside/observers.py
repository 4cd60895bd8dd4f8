"""Chooses the observer that does a job."""

from lightning_det.diagnose.inside.host import CommandHost
from lightning_det.diagnose.inside.probe import Probe
from lightning_det.diagnose.inside.replayer import Replayer
from lightning_det.diagnose.inside.reporter import Reporter
from lightning_det.diagnose.inside.sketcher import Sketcher
from lightning_det.diagnose.job import Job


def observer_for(job: Job, host: CommandHost, *, added: str | None = None) -> Reporter:
    """`added` names what the command has added to a script that does not use this package by itself."""
    if job.replay:
        return Replayer(job, host)
    return Sketcher(job, host) if job.sketch else Probe(job, host, added=added)
