"""Changes Lightning, in a process that `check` started, so that `fit` does the job and writes to no user's folder.

The classes are changed, since the entry point is not told which trainer is being built.
"""

import fcntl
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from _lightning_det_entry import JOB_VARIABLE
from lightning_det.diagnose.inside.probe import Probe
from lightning_det.diagnose.inside.silence import silence
from lightning_det.diagnose.job import Files, Job
from lightning_det.strategies import DeterministicMixin
from lightning_det.trainer.callback import Deterministic
from lightning_det.trainer.internals.interception import intercept, is_tuning, move_root
from lightning_det.trainer.listeners import before_checkpointers, callbacks_of, is_checkpointer
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


@cache
def take_over() -> None:
    job = Job.read(os.environ[JOB_VARIABLE])
    threading.Thread(target=_end_with_check, args=(job,), daemon=True).start()
    intercept("build", partial(_build, job))
    intercept("select checkpoint", partial(_select_checkpoint, job))
    intercept("attach callbacks", partial(_attach_callbacks, job))
    intercept("save", partial(_save_checkpoint, job))


def _end_with_check(job: Job) -> None:
    """`check` holds this lock for as long as it lives, so even a SIGKILL to it leaves no script running."""
    with job.files.job.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)


class _Stowaway:
    """A spawned rank builds no trainer. It unpickles one, and this with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return take_over, ()


def _build(job: Job, trainer: "Trainer", original: Callable[..., None], *arguments: Any) -> None:
    vars(trainer)["_lightning_det_check"] = _Stowaway()
    move_root(trainer, str(job.files.scripts_root))
    original(*arguments)
    _redirect(job, trainer)


def _redirect(job: Job, trainer: "Trainer") -> None:
    for logger in trainer.loggers:
        silence(logger, str(job.files.scripts_root))
    for number, saver in enumerate(filter(is_checkpointer, callbacks_of(trainer))):
        if hasattr(saver, "dirpath"):
            saver.dirpath = str(job.files.scripts_checkpoints / str(number))


def _is_the_fit(trainer: "Trainer") -> bool:
    return trainer.state.fn == "fit" and not is_tuning(trainer)


def _select_checkpoint(
    job: Job, trainer: "Trainer", original: Callable[..., Any], stage: Any, path: Any, **options: Any
) -> Any:
    if _is_the_fit(trainer) and (job.resumes or job.ignore_ckpt_path):
        return job.resumes and str(Files(job.resumes).checkpoint)
    return original(stage, path, **options)


def _attach_callbacks(job: Job, trainer: "Trainer", original: Callable[..., None]) -> None:
    """Only now are the module's own callbacks known."""
    original()
    _redirect(job, trainer)
    vars(trainer)["profiler"] = in_namespace_of(trainer, "profilers.PassThroughProfiler")()
    if trainer.num_nodes > 1:
        raise RuntimeError("lightning-det check runs on one node. Give the script num_nodes=1.")
    callbacks = callbacks_of(trainer)[:]
    own = next((item for item in callbacks if isinstance(item, Deterministic)), None)
    if own is None and not _is_the_fit(trainer):
        return
    deterministic = own or Deterministic()
    kernels = job.kernels and deterministic._options.kernels
    deterministic._mode = replace(deterministic._mode, kernels=kernels)
    deterministic._options = replace(
        deterministic._options, on_divergence="warn", ledger_dir=job.files.ledger, every_n_steps=1, kernels=kernels
    )
    if _is_the_fit(trainer):
        if own is None:
            callbacks.insert(before_checkpointers(callbacks), deterministic)
        is_added = own is None and not isinstance(trainer.strategy, DeterministicMixin)
        vars(trainer)["callbacks"] = [Probe(job, deterministic, is_added=is_added), *callbacks]


def _save_checkpoint(
    job: Job, trainer: "Trainer", original: Callable[..., None], filepath: Any, *arguments: Any, **options: Any
) -> None:
    if not Path(os.path.realpath(filepath)).is_relative_to(job.files.folder.parent):
        filepath = job.files.scripts_checkpoints / "saved" / Path(filepath).name
    original(filepath, *arguments, **options)
