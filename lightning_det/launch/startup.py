"""Prepares each Python process of the command. This file must not import torch before the script does."""

import atexit
import os
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from _lightning_det_entry import JOB_VARIABLE
from lightning_det import imports, namespaces
from lightning_det.autoresume import variables
from lightning_det.autoresume.entropy import seed_process
from lightning_det.ledger.text import plain


def prepare_process() -> None:
    if os.environ.get(JOB_VARIABLE):  # the runs of `check` and `replay` are no part of the job
        os.environ.pop(variables.FOLDER, None)
    folder = os.environ.get(variables.FOLDER)
    if not folder:
        return
    with suppress(OSError):  # the fit will name what is wrong with the folder
        seed_process(Path(folder))
    namespaces.when_imported(lambda _: _join_lightning())
    imports.when_imported("transformers.trainer", lambda *_: _join_transformers(), ExitStack())
    atexit.register(_say_if_unused, folder, os.environ.get(variables.PROCESS))


@cache
def _join_lightning() -> None:
    from lightning_det.trainer.joining import add_callback_to_each_fit

    add_callback_to_each_fit()


def _join_transformers() -> None:
    from lightning_det.transformers.joining import attach_to_each_training

    attach_to_each_training()


def _say_if_unused(folder: str, commands_process: str | None) -> None:
    if commands_process == str(os.getpid()) and not os.path.exists(os.path.join(folder, variables.LOCK_FILE)):
        print(
            f"lightning-det: nothing was saved in {plain(folder)}, since no Trainer of Lightning or of transformers "
            "began to train.",
            file=sys.stderr,
        )
