"""Tells what a path on the command line points at."""

from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.checkpoints import SHARDED_FILE, Checkpoint, load_checkpoint
from lightning_det.diagnose.stored.ledgers import Folder, Tree, trees_at


def open_path(path: str) -> Checkpoint | list[Tree]:
    place = Folder(path)
    try:
        if not path or not place.fs.exists(place.root):
            raise CannotTellError(f"{path or repr(path)} does not exist. Give a checkpoint or a ledger's folder.")
        is_file = place.fs.isfile(place.root)
        if (is_file and not place.name.endswith(".ledger")) or SHARDED_FILE in place.listing():
            return load_checkpoint(place)
        trees = trees_at(place)
    except OSError as error:
        raise CannotTellError(f"cannot read {path}: {error}") from error
    if trees:
        return trees
    if is_file:
        raise CannotTellError(f"{path} is not in its place in a ledger. Give the whole folder that the run wrote.")
    raise CannotTellError(
        f"{path} holds no ledger and is no sharded checkpoint. Give a checkpoint file, or the ledger_dir, which is "
        "<default_root_dir>/lightning_det unless the script sets it."
    )
