"""Tells what a path on the command line points at."""

import fnmatch
from collections.abc import Sequence
from contextlib import suppress

from lightning_det.core.entry import ENTRY_FILE, STATE_FILE
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.checkpoints import SHARDED_FILE, Checkpoint, load_checkpoint
from lightning_det.diagnose.stored.ledgers import Folder, Tree, trees_at

# The files in a folder of `save_state`, of which one holds a loop's state.
_REGISTERED_WITH_ACCELERATE = "custom_checkpoint_*.pkl"


def open_path(path: str, *, trust: bool = False, device: str = "cpu") -> Checkpoint | list[Tree]:
    place = Folder(path)
    try:
        if not path or not place.fs.exists(place.root):
            raise CannotTellError(f"{path or repr(path)} does not exist. Give a checkpoint or a ledger's folder.")
        is_file = place.fs.isfile(place.root)
        if (is_file and not place.name.endswith(".ledger")) or {SHARDED_FILE, ENTRY_FILE, STATE_FILE} & {
            *place.listing()
        }:
            return load_checkpoint(place, trust=trust, device=device)
        for name in fnmatch.filter(place.listing(), _REGISTERED_WITH_ACCELERATE):
            with suppress(CannotTellError):  # another object's state
                return load_checkpoint(place.child(name), trust=trust, device=device)
        trees = trees_at(place)
    except OSError as error:
        raise CannotTellError(f"cannot read {path}: {error}") from error
    if trees:
        return trees
    if is_file:
        raise CannotTellError(f"{path} lies outside its ledger's folders. Give the whole folder that the run wrote.")
    raise CannotTellError(
        f"{path} holds no ledger and is not a sharded checkpoint. Give a checkpoint file, or the ledger_dir, which is "
        "<default_root_dir>/lightning_det unless the script sets it."
    )


def open_run(
    path: str, ledger_dirs: Sequence[str], *, trust: bool = False, device: str = "cpu"
) -> tuple[Tree | None, Checkpoint | None]:
    """One run's ledger, which a checkpoint may lack, and the checkpoint if the path is one."""
    found = open_path(path, trust=trust, device=device)
    if isinstance(found, Checkpoint):
        return found.ledger(ledger_dirs), found
    if len(found) > 1:
        folders = ", ".join(str(tree.folder) for tree in found)
        raise CannotTellError(f"{path} holds {len(found)} runs. Give one of them, here oldest first: {folders}")
    return found[0], None
