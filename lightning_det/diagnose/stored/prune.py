"""`lightning-det prune`: deletes the start of each rank's records, up to the first part that something needs."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any

from lightning_det.diagnose.outcome import CannotTellError, Outcome
from lightning_det.diagnose.stored.ledgers import Branch, Folder, Tree, first_batch_in, trees_at
from lightning_det.diagnose.stored.needs import Need, needs_in
from lightning_det.ledger.reader import UnreadableError, read_header
from lightning_det.ledger.store import PRUNED_FILE


def prune(path: str, checkpoint_dirs: Sequence[str], *, delete: bool) -> Outcome:
    folders = list(map(_existing, [path, *checkpoint_dirs]))
    # The ledger is listed first, so that a part which a live job adds meanwhile is never judged.
    trees = trees_at(folders[0])
    if not trees:
        raise CannotTellError(f"{folders[0]} holds no ledger. Give the default_root_dir, or the ledger_dir.")
    needs = needs_in(folders)
    runs = [_pruned(tree, needs, delete=delete) for tree in trees]
    return {"verdict": "same", "path": str(folders[0]), "deleted": delete, "runs": runs}


def _existing(path: str) -> Folder:
    folder = Folder(path)
    if not path or not folder.fs.exists(folder.root):
        raise CannotTellError(f"{folder if path else repr(path)} does not exist, so nothing was deleted.")
    return folder


def _pruned(tree: Tree, needs: list[Need], *, delete: bool) -> dict[str, Any]:
    files: dict[str, int] = {}
    for branch in _prunable(tree, needs):
        for rank in branch.parts:
            folder = branch.folder.child(f"rank{rank}")
            unneeded = list(_files_of(folder, _unneeded_parts(tree, branch, rank, needs)))
            files |= {str(file): file.fs.size(file.root) for file in unneeded}
            if delete and unneeded:
                _delete(folder, unneeded)
    checkpoints = [need.file for branch in tree.branches for need in _needs_of(branch, needs)]
    return {
        "folder": str(tree.folder),
        "checkpoints": list(dict.fromkeys(checkpoints)),
        "files": list(files),
        "bytes": sum(files.values()),
    }


def _needs_of(branch: Branch, needs: list[Need]) -> list[Need]:
    return [need for need in needs if need.segment == branch.segment.name]


def _prunable(tree: Tree, needs: list[Need]) -> list[Branch]:
    """The segments that led to a known checkpoint. Any other's checkpoints may lie elsewhere, or be yet to come."""
    lines = [tree.history(branch).line for branch in tree.branches if _needs_of(branch, needs)]
    return [
        branch
        for branch in tree.branches
        if any(branch is member for line in lines for member in line) and not _is_needed_whole(tree, branch, needs)
    ]


def _is_needed_whole(tree: Tree, branch: Branch, needs: list[Need]) -> bool:
    if any(need.places is None for need in _needs_of(branch, needs)):
        return True
    # A deliberate change's first run is the reference for the same change from the same checkpoint.
    return "branched_at" in branch.header and any(
        need.places is None or any(place.batch == branch.first_batch for place in need.places)
        for parent in filter(branch.continues, tree.branches)
        for need in _needs_of(parent, needs)
    )


def _unneeded_parts(tree: Tree, branch: Branch, rank: int, needs: list[Need]) -> list[str]:
    """The last part always stays: a live job writes it, and it has the verdict."""
    parts = branch.parts[rank]
    places = [place for need in _needs_of(branch, needs) for place in need.places or () if place.rank == rank]
    read_from = [_reached_by(reader) for reader in tree.branches if _may_read(reader, branch)]
    unneeded = []
    for part, following in pairwise(parts):
        is_of_checkpoint = any(_serial(place.part) <= _serial(part) for place in places)
        if is_of_checkpoint or any(batch <= first_batch_in(following) for batch in read_from):
            break
        unneeded.append(part)
    return list(takewhile(lambda part: _is_own(branch, rank, part), unneeded))


def _may_read(reader: Branch, branch: Branch) -> bool:
    """Whether that resume is compared with this segment. It may be running still, with its checkpoint deleted."""
    start = branch.segment.name.partition("-from-")[2]
    is_later_sibling = reader.segment.name > branch.segment.name and reader.segment.name.endswith(f"-from-{start}")
    return reader.continues(branch) or (is_later_sibling and "branched_at" in reader.header)


def _reached_by(reader: Branch) -> int:
    """A batch that all its ranks have come to."""
    return min(first_batch_in(parts[-1]) for parts in reader.parts.values())


def _serial(part: str) -> int:
    return int(part.partition("-")[2].partition(".")[0])


def _is_own(branch: Branch, rank: int, part: str) -> bool:
    """A file is deleted only if its header says that it is that part."""
    try:
        read_header(branch.folder, branch.segment, rank, part)
    except UnreadableError:
        return False
    return True


def _files_of(folder: Folder, parts: list[str]) -> Iterator[Folder]:
    """Each part with its further pieces, oldest first, so that an interrupted deletion leaves no gap."""
    names = folder.listing()
    for part in parts:
        yield from (folder.child(name) for name in names if re.fullmatch(rf"{re.escape(part)}(\.\d+)?", name))


def _delete(folder: Folder, files: list[Folder]) -> None:
    try:
        if PRUNED_FILE not in folder.listing():
            folder.replace(folder.child(PRUNED_FILE).root, b"")
        for file in files:
            file.fs.rm_file(file.root)
    except OSError as error:
        raise CannotTellError(f"cannot delete in {folder} ({error}). All that is needed is still there.") from error
