"""Finds the checkpoints from which a step can be replayed. Only a checkpoint's entry tells, so each one is opened."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from lightning_det.core.entry import ENTRY_FILE, segment_of
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.checkpoints import SHARDED_FILE, Checkpoint, load_checkpoint
from lightning_det.diagnose.stored.ledgers import Folder, History

# These limits stop a search that runs into a dataset's folder. A missed checkpoint only makes the replay longer.
_MOST_ENTRIES = 50_000
_MOST_OTHER_FILES = 200
_OTHER_SUFFIXES = (".pt", ".pth")


def unfit_because(checkpoint: Checkpoint, history: History, step: int, batch: int) -> str | None:
    entry = checkpoint.entry
    own = [rank["now"] for rank in checkpoint.ranks.values()]
    if not (segment := segment_of(entry)):
        return "points at no ledger, as it was saved outside the training or after the weights were changed"
    if segment.run != history.tip.segment.run:
        return f"belongs to another run ({segment.run}, and not {history.tip.segment.run})"
    saved_at = checkpoint.position["step"]
    is_within = saved_at == step and any(now["gradients"]["pending"] for now in own)
    if saved_at > step or checkpoint.next_batch > batch or is_within:
        return f"was saved {'within' if saved_at == step else 'at'} step {saved_at}, after the start of step {step}"
    if flaw := next(filter(None, (entry["inexact"], *(now.get("inexact") for now in own))), None):
        return f"is not exact: {flaw}"
    return None


def is_on_branch(checkpoint: Checkpoint, history: History) -> bool:
    """A checkpoint is off the branch if its fit saved it after the point from which the branch's next fit resumed."""
    ends = [branch.first_batch for branch in history.line[1:]] + [float("inf")]
    segment = segment_of(checkpoint.entry)
    batch = checkpoint.next_batch
    return any(branch.segment == segment and batch <= end for branch, end in zip(history.line, ends, strict=True))


def nearest_checkpoint(history: History, step: int, batch: int, places: Sequence[str]) -> str | None:
    found = []
    for checkpoint in _checkpoints_in(places):
        if not unfit_because(checkpoint, history, step, batch) and is_on_branch(checkpoint, history):
            place = checkpoint.place
            # Of one step's files, `last.ckpt` is the one that a running job will replace.
            found.append((checkpoint.next_batch, not place.name.startswith("last"), place.location))
    return max(found, key=lambda item: item[:2])[2] if found else None


def loops_checkpoints(history: History, places: Sequence[str]) -> list[str]:
    """The files on this machine that hold a state of that run, if it is a hand-written loop's."""
    paths = []
    for checkpoint in _checkpoints_in(places):
        segment = segment_of(checkpoint.entry)
        if checkpoint.is_of_loop and segment and segment.run == history.tip.segment.run:
            paths.append(os.path.realpath(checkpoint.place.root))
    return list(filter(os.path.isfile, paths))


def _checkpoints_in(places: Sequence[str]) -> Iterator[Checkpoint]:
    for place in _candidates(places):
        with suppress(CannotTellError):  # foreign, damaged, or being written
            yield load_checkpoint(place, device="meta")


def _candidates(places: Sequence[str]) -> Iterator[Folder]:
    """Each place is a checkpoint, or a folder that is searched from the top down."""
    seen: set[str] = set()
    for start in places:
        waiting = deque([start])
        budget = _MOST_ENTRIES
        while waiting and budget > 0:
            try:
                place = Folder(waiting.popleft())
                if str(place) in seen:
                    continue
                files, folders = _contents(place)
            except Exception:  # the folder is missing or unreadable, and each remote store has its own exceptions
                continue
            seen.add(str(place))
            if files is None or SHARDED_FILE in files or ENTRY_FILE in files:
                yield place
                continue
            budget -= 1 + len(files)
            others = [name for name in files if name.endswith(_OTHER_SUFFIXES)]
            names = [name for name in files if name.endswith(".ckpt")]
            if len(others) <= _MOST_OTHER_FILES:
                names += others
            yield from (child for child in map(place.child, names) if str(child) not in seen)
            waiting += [f"{place.location}/{name}" for name in folders if not name.startswith((".", "site-packages"))]


def _contents(place: Folder) -> tuple[list[str] | None, list[str]]:
    """The names of the files and of the folders in `place`. The first is None if `place` is itself a file."""
    if place.fs.isfile(place.root):
        return None, []
    files = list[str]()
    folders = list[str]()
    for item in place.fs.ls(place.root, detail=True):
        is_folder = item["type"] == "directory" or (item.get("islink") and place.fs.isdir(item["name"]))
        (folders if is_folder else files).append(item["name"].rstrip("/").rpartition("/")[2])
    return sorted(files), sorted(folders)
