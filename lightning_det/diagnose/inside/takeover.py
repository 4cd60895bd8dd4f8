"""Changes Lightning, in a process that `check` started, so that `fit` does the job and writes to no user's folder.

The classes are changed, since the entry point is not told which trainer is being built.
"""

import fcntl
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from pathlib import Path
from typing import Any

from _lightning_det_entry import JOB_VARIABLE
from lightning_det.callback import Deterministic
from lightning_det.diagnose.inside.probe import Probe
from lightning_det.diagnose.inside.silence import silence
from lightning_det.diagnose.job import Files, Job
from lightning_det.internals.hooks import CHECKPOINTERS
from lightning_det.namespaces import in_every_namespace, in_namespace_of
from lightning_det.strategies import DeterministicMixin

_CONNECTORS = "trainer.connectors."


@cache
def take_over() -> None:
    job = Job.read(os.environ[JOB_VARIABLE])
    threading.Thread(target=_end_with_check, args=(job,), daemon=True).start()
    _wrap(job, _CONNECTORS + "logger_connector._LoggerConnector", "configure_logger", _build)
    _wrap(job, _CONNECTORS + "checkpoint_connector._CheckpointConnector", "_select_ckpt_path", _select_checkpoint)
    _wrap(job, _CONNECTORS + "callback_connector._CallbackConnector", "_attach_model_callbacks", _attach_callbacks)
    _wrap(job, "Trainer", "save_checkpoint", _save_checkpoint)


def _end_with_check(job: Job) -> None:
    """`check` holds this lock for as long as it lives, so even a SIGKILL to it leaves no script running."""
    with job.files.job.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
    os.killpg(0, signal.SIGKILL)


def _wrap(job: Job, path: str, name: str, wrapper: Callable[..., Any]) -> None:
    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(original)(lambda *arguments, **options: wrapper(job, original, *arguments, **options))

    for owner in in_every_namespace(path):
        setattr(owner, name, wrapped(getattr(owner, name)))


class _Stowaway:
    """A spawned rank builds no trainer. It unpickles one, and this with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return take_over, ()


def _build(job: Job, original: Callable[..., None], connector: Any, *arguments: Any) -> None:
    trainer = connector.trainer
    trainer._lightning_det_check = _Stowaway()
    trainer._default_root_dir = str(job.files.scripts_root)
    original(connector, *arguments)
    _redirect(job, trainer)


def _redirect(job: Job, trainer: Any) -> None:
    for logger in trainer.loggers:
        silence(logger, str(job.files.scripts_root))
    for number, saver in enumerate(item for item in trainer.callbacks if isinstance(item, CHECKPOINTERS)):
        if hasattr(saver, "dirpath"):
            saver.dirpath = str(job.files.scripts_checkpoints / str(number))


def _is_the_fit(trainer: Any) -> bool:
    """The Tuner calls `fit` too, for trials that it then undoes."""
    return trainer.state.fn == "fit" and not any(getattr(item, "_early_exit", False) for item in trainer.callbacks)


def _select_checkpoint(
    job: Job, original: Callable[..., Any], connector: Any, stage: Any, path: Any, **options: Any
) -> Any:
    if _is_the_fit(connector.trainer) and (job.resumes or job.ignore_ckpt_path):
        return job.resumes and str(Files(job.resumes).checkpoint)
    return original(connector, stage, path, **options)


def _attach_callbacks(job: Job, original: Callable[..., None], connector: Any) -> None:
    """Only now are the module's own callbacks known."""
    original(connector)
    trainer = connector.trainer
    _redirect(job, trainer)
    trainer.profiler = in_namespace_of(trainer, "profilers.PassThroughProfiler")()
    if trainer.num_nodes > 1:
        raise RuntimeError("lightning-det check runs on one node. Give the script num_nodes=1.")
    callbacks = list(trainer.callbacks)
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
        savers = (number for number, item in enumerate(callbacks) if isinstance(item, CHECKPOINTERS))
        if own is None:
            callbacks.insert(next(savers, len(callbacks)), deterministic)
        is_added = own is None and not isinstance(trainer.strategy, DeterministicMixin)
        trainer.callbacks = [Probe(job, deterministic, is_added=is_added), *callbacks]


def _save_checkpoint(
    job: Job, original: Callable[..., None], trainer: Any, filepath: Any, *arguments: Any, **options: Any
) -> None:
    if not Path(os.path.realpath(filepath)).is_relative_to(job.files.folder.parent):
        filepath = job.files.scripts_checkpoints / "saved" / Path(filepath).name
    original(trainer, filepath, *arguments, **options)
