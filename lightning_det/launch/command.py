"""Replaces this process by the user's command, so that signals, output and the exit status are the command's own."""

import os
import secrets
import shlex
import signal
import sys
from pathlib import Path

from lightning_det.autoresume import variables
from lightning_det.ledger.text import plain

# Python imports the `sitecustomize` in this folder as it starts.
_SITE = Path(__file__).with_name("site")
# A script may order its data by a set before it builds its Trainer.
_DEFAULTS = {"PYTHONHASHSEED": "0"}


def run(folder: str, every: str | None, command: list[str]) -> int:
    """Returns only if the command cannot be started, with the status that a shell gives then."""
    environment = _DEFAULTS | dict(os.environ)
    environment[variables.FOLDER] = folder
    environment[variables.INTERVAL] = every or ""
    environment[variables.PROCESS] = str(os.getpid())
    environment[variables.START] = secrets.token_hex(8)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(
            f"lightning-det: cannot start {plain(shlex.quote(command[0]))}: {error.strerror}. Give the whole command, "
            "as in lightning-det run DIR -- python train.py",
            file=sys.stderr,
        )
        return 127 if isinstance(error, FileNotFoundError) else 126
