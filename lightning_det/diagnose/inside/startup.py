"""Prepares each Python process that a command starts. This file must not import torch before the script does."""

import importlib
from contextlib import ExitStack
from functools import cache, partial

from lightning_det import imports, namespaces
from lightning_det.diagnose.guard.file_functions import divert_file_functions
from lightning_det.diagnose.guard.libraries import divert_libraries
from lightning_det.diagnose.guard.operations import Operations
from lightning_det.diagnose.guard.shadow import Shadow
from lightning_det.diagnose.inside.faults import own_work
from lightning_det.diagnose.inside.process import folders_of, present_job

# Once the script has imported the module on the left, `join(job)` of the file on the right is called.
# Lightning is joined through its entry point instead.
_JOINING_FILES = {
    "lightning_det.loop.interface": "join_loop",
    "transformers.trainer": "join_transformers",
}


@cache
def prepare_process() -> None:
    """Called as Python starts, since a script may write files and use loggers long before it trains."""
    job = present_job()
    namespaces.when_imported(_silence_loggers)
    for module, file in _JOINING_FILES.items():
        imports.when_imported(module, partial(_join, file), ExitStack())
    with own_work(job):  # Python would only print an error of `sitecustomize`, and run the script unguarded
        operations = Operations(Shadow(str(job.files.shadow), folders_of(job)))
        divert_file_functions(operations)
        divert_libraries(operations)


@cache
def join_lightning() -> None:
    """Called when the script builds its first Trainer."""
    prepare_process()
    _join("join_trainer")


def _join(file: str, *_: object) -> None:
    job = present_job()
    with own_work(job):
        importlib.import_module(f"{__package__}.{file}").join(job)


def _silence_loggers(namespace: str) -> None:
    from lightning_det.diagnose.inside.join_trainer import silence_loggers

    silence_loggers(present_job(), namespace)
