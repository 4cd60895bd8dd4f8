"""Joins a command to the script's Lightning Trainer. No other file of `diagnose/` imports that host.

Lightning's classes are changed, since its entry point is not told which trainer is being built.
"""

import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import _lightning_det_entry
from lightning_det.diagnose.guard.shadow import reading_originals
from lightning_det.diagnose.inside.faults import own_work
from lightning_det.diagnose.inside.host import options_under
from lightning_det.diagnose.inside.observers import observer_for
from lightning_det.diagnose.inside.process import prepare_training
from lightning_det.diagnose.inside.starting import checkpoint_to_load
from lightning_det.diagnose.job import Job
from lightning_det.diagnose.stored.checkpoints import read_contents, untrusted
from lightning_det.diagnose.stored.inert import stand_in_within
from lightning_det.diagnose.stored.ledgers import Folder
from lightning_det.diagnose.trace.sites import outermost_calls
from lightning_det.strategies import DeterministicMixin
from lightning_det.trainer.callback import Deterministic
from lightning_det.trainer.commands import outputs
from lightning_det.trainer.commands.callback import ObservingCallback
from lightning_det.trainer.commands.host import ObservedFit
from lightning_det.trainer.commands.hyperparameters import replace_hyperparameters
from lightning_det.trainer.commands.silence import silence_new_loggers
from lightning_det.trainer.internals.interception import intercept, is_tuning, move_root
from lightning_det.trainer.internals.names import OUTERMOST_CALL
from lightning_det.trainer.listeners import before_checkpointers, callbacks_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# The trainer's attribute for the folders in which the script would have saved its checkpoints.
_PLACES = "_lightning_det_places"


def silence_loggers(job: Job, namespace: str) -> None:
    silence_new_loggers(namespace, str(job.files.scripts_root))


def join(job: Job) -> None:
    """From now on, `fit` does the job and no Trainer writes to a remote store."""
    prepare_training()
    outermost_calls.add(OUTERMOST_CALL)
    intercept("build", partial(_build, job))
    intercept("select checkpoint", partial(_select_checkpoint, job))
    intercept("attach callbacks", partial(_attach_callbacks, job))
    intercept("save", partial(_save_checkpoint, job))


class _JoinOnUnpickling:
    """A spawned rank unpickles its trainer and builds none, so Lightning does not call the entry point there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _lightning_det_entry.callbacks, ()


def _build(job: Job, trainer: "Trainer", original: Callable[..., None], *arguments: Any) -> None:
    vars(trainer)["_lightning_det_check"] = _JoinOnUnpickling()
    root = trainer.default_root_dir
    move_root(trainer, str(job.files.scripts_root))
    original(*arguments)
    with own_work(job):
        places = [*outputs.output_folders(trainer), root]
        vars(trainer)[_PLACES] = [place for place in places if not _is_commands_own(job, place)]
        outputs.redirect(trainer, job.files.scripts_root, job.files.scripts_checkpoints)


def _is_commands_own(job: Job, path: str) -> bool:
    return any(map(Path(os.path.realpath(path)).is_relative_to, (job.files.folder, job.files.scripts_checkpoints)))


def _is_real_fit(trainer: "Trainer") -> bool:
    return trainer.state.fn == "fit" and not is_tuning(trainer)


def _select_checkpoint(
    job: Job, trainer: "Trainer", original: Callable[..., Any], stage: Any, path: Any, **options: Any
) -> Any:
    scripts_choice = partial(original, stage, path, **options)
    if not _is_real_fit(trainer):
        return scripts_choice()
    places = [*vars(trainer)[_PLACES], str(path)] if path else vars(trainer)[_PLACES]
    return checkpoint_to_load(job, places, scripts_choice)


def _attach_callbacks(job: Job, trainer: "Trainer", original: Callable[..., None]) -> None:
    """The module's own callbacks are known only after this step of Lightning."""
    original()
    with own_work(job):
        outputs.redirect(trainer, job.files.scripts_root, job.files.scripts_checkpoints)
        outputs.switch_off_profiler(trainer)
        outputs.keep_remote_checkpoints(trainer)
        if trainer.num_nodes > 1:
            job.refuse("the script asks for several nodes, and this command runs on one. Give it num_nodes=1.")
        scripts_own = next((item for item in callbacks_of(trainer) if isinstance(item, Deterministic)), None)
        if _is_real_fit(trainer):
            _observe(job, trainer, scripts_own)
        elif scripts_own:
            scripts_own._serve_command(partial(options_under, job))


def _observe(job: Job, trainer: "Trainer", scripts_own: Deterministic | None) -> None:
    callbacks = list(callbacks_of(trainer))
    deterministic = scripts_own or Deterministic()
    deterministic._serve_command(partial(options_under, job))
    if not scripts_own:
        callbacks.insert(before_checkpointers(callbacks), deterministic)
    is_added = not scripts_own and not isinstance(trainer.strategy, DeterministicMixin)
    fit = ObservedFit(trainer, deterministic)
    observer = observer_for(job, fit, added="Deterministic() callback" if is_added else None)
    vars(trainer)["callbacks"] = [ObservingCallback(fit, observer), *callbacks]
    if job.replay:
        vars(trainer.strategy)["load_checkpoint"] = partial(_load_original, trainer)
        vars(trainer.strategy.checkpoint_io)["load_checkpoint"] = partial(_load_with_objects, job, trainer)


def _load_original(trainer: "Trainer", *arguments: Any, **options: Any) -> dict[str, Any]:
    """Reads the user's file, even if this run of the script has written a diverted one under its name."""
    with reading_originals():
        return type(trainer.strategy).load_checkpoint(trainer.strategy, *arguments, **options)


def _load_with_objects(job: Job, trainer: "Trainer", path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
    """A script that has never resumed does not say whether objects in its checkpoints may be loaded."""
    assert job.replay
    plugin = trainer.strategy.checkpoint_io
    try:
        return type(plugin).load_checkpoint(plugin, path, *arguments, **options)
    except pickle.UnpicklingError:
        contents = read_contents(Folder(str(path)), trust=job.replay.trust)
    replace_hyperparameters(trainer, contents, stand_in_within)
    if kind := stand_in_within(contents):
        job.refuse(untrusted(path, kind))
    return contents


def _save_checkpoint(
    job: Job, trainer: "Trainer", original: Callable[..., None], filepath: Any, *arguments: Any, **options: Any
) -> None:
    if outputs.is_remote(filepath):
        filepath = job.files.scripts_checkpoints / "saved" / Path(filepath).name
    original(filepath, *arguments, **options)
