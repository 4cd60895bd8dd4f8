"""Where a run's files may lie, and which folders a replay must leave as they are."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.ledgers import Tree

_SYSTEMS = ("/dev", "/proc", "/sys", "/run", "/tmp", "/var/tmp")
# Compilers and other programs write here too, and must find the folders that Python has made for them.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "NUMBA_CACHE_DIR"),
)
_CACHES_AT_HOME = (".cache", ".triton", ".nv", "Library/Caches")


def places_of(tree: Tree, given: Checkpoint | None) -> list[str]:
    """By default, the folder above the `ledger_dir` is the run's root."""
    ledger_dir = tree.folder.parent
    return [place.location for place in (*([given.place, given.place.parent] if given else []), ledger_dir.parent)]


def protected_folders(places: Iterable[str], command: Sequence[str], own: Path) -> dict[str, bool]:
    """All is the user's but caches and temporary folders, and within those what the run or the command names."""
    named = (os.path.abspath(word.rpartition("=")[2]) for word in command[1:])
    users = [os.getcwd(), *(path for path in (*places, *named) if os.path.exists(path))]
    folders = [os.path.dirname(path) if os.path.isfile(path) else path for path in users]
    others = [*_SYSTEMS, tempfile.gettempdir(), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    others += [os.path.expanduser(f"~/{name}") for name in _CACHES_AT_HOME]
    rules = dict.fromkeys(map(os.path.realpath, ["/", *folders]), True)
    return rules | dict.fromkeys(map(os.path.realpath, [*others, str(own)]), False)
