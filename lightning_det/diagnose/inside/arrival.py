"""What has to hold from a Python's start, long before a Trainer is built. Torch is the script's to import."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import ModuleType
from typing import Any

from _lightning_det_entry import JOB_VARIABLE
from lightning_det import imports, namespaces
from lightning_det.diagnose.inside.shadow import Shadow
from lightning_det.diagnose.job import NOT_FOR_LOOPS, Job


@cache
def arrive() -> Job:
    job = Job.read(os.environ[JOB_VARIABLE])
    namespaces.when_imported(lambda namespace: _silence_loggers(job, namespace))
    _after_import("lightning_det.loop.interface", lambda module: _refuse_own_loops(job, module))
    if job.replay:
        shadow = Shadow(str(job.files.shadow), job.replay.protected)
        shadow.install()
        _after_import(
            "torch", lambda torch: _redirect(shadow, torch.serialization._open_zipfile_writer_file, "__init__")
        )
        _after_import("safetensors", lambda module: _redirect(shadow, module, "serialize_file"))
    return job


def _after_import(name: str, adjust: Callable[[ModuleType], None]) -> None:
    imports.when_imported(name, lambda module, _: adjust(module), ExitStack())


def _silence_loggers(job: Job, namespace: str) -> None:
    from lightning_det.diagnose.inside.silence import silence_new_loggers

    silence_new_loggers(namespace, str(job.files.scripts_root))


def _refuse_own_loops(job: Job, module: ModuleType) -> None:
    reason = f"the script trains in a DeterministicLoop. {NOT_FOR_LOOPS}"
    module.DeterministicLoop.__enter__ = lambda _: job.refuse(reason)


def _redirect(shadow: Shadow, holder: Any, name: str) -> None:
    """For a function whose second argument is a file, which it writes without Python."""
    original = getattr(holder, name)

    def redirected(first: Any, filename: Any, *arguments: Any, **options: Any) -> Any:
        return original(first, shadow.path_to_write(filename), *arguments, **options)

    setattr(holder, name, redirected)
