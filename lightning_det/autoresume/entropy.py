"""A script without a seed splits its data anew at each start. Under the command it gets its first start's draws.

Each process seeds the global generators from entropy, as their libraries would. The folder keeps that seed for the
processes that came to train, so no others draw alike. This file must not import torch or NumPy before the script does.
"""

import hashlib
import os
import random
import sys
from contextlib import ExitStack
from pathlib import Path

from lightning_det import imports
from lightning_det.autoresume import files, variables
from lightning_det.autoresume.counting import first_fit

_FILE = "seeds.json"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def seed_process(folder: Path) -> None:
    """Called before the script runs. A child of multiprocessing is left alone, and speaks for its parent."""
    if any(argument.startswith("from multiprocessing.") for argument in sys.orig_argv):
        return
    identity = (first_fit(folder), sys.orig_argv[1:], [os.environ.get(name) for name in _RANK_VARIABLES])
    process = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    seed = _stored(folder).get(process) or int.from_bytes(os.urandom(8), "big")
    os.environ[variables.SEED] = f"{process} {seed}"
    random.seed(f"python {seed}")
    imports.when_imported("numpy.random", lambda *_: _seed_numpy(seed), ExitStack())
    imports.when_imported("torch", lambda *_: sys.modules["torch"].default_generator.manual_seed(seed), ExitStack())


def _seed_numpy(seed: int) -> None:
    sys.modules["numpy.random"].seed(divmod(seed, 2**32))


def _stored(folder: Path) -> dict[str, int]:
    return files.read_json(folder / _FILE) or {}


def keep_seeds(folder: Path, of_ranks: list[str | None]) -> None:
    """Takes each rank's variable. Ranks that cannot be told apart at their start must go on drawing differently."""
    pairs = [text.split() for text in set(of_ranks) if text]
    processes = [process for process, _ in pairs]
    new = {process: int(seed) for process, seed in pairs if processes.count(process) == 1}
    stored = _stored(folder)
    if stored | new != stored:
        files.write_json(folder / _FILE, stored | new)
