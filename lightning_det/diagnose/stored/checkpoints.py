"""Loads a checkpoint without running any code from it, and finds its ledger."""

import pickle
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_det.core.entry import entry_in, place_of, segment_of
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.ledgers import Folder, Tree, tree_in
from lightning_det.ledger.store import DEFAULT_FOLDER

# Where Lightning puts all but the tensors in a sharded checkpoint.
SHARDED_FILE = "meta.pt"


@dataclass
class Checkpoint:
    place: Folder
    contents: dict[str, Any]
    entry: dict[str, Any]

    @property
    def is_folder(self) -> bool:
        return self.place.fs.isdir(self.place.root)

    @property
    def ranks(self) -> dict[int, dict[str, Any]]:
        """A save after an exception has the state of one rank only."""
        return {rank: own for rank, own in enumerate(self.entry["ranks"]) if own}

    @property
    def position(self) -> dict[str, Any]:
        saved = next(iter(self.ranks.values()))["now"]["position"]
        batches = saved["progress"]["epoch_loop.batch_progress"]
        return {
            "step": self.contents.get("global_step"),
            "epoch": self.contents.get("epoch"),
            "batches": batches["total"]["ready"],
            "batches_in_epoch": batches["current"]["ready"],
            "phase": saved["phase"],
        }

    def ledger(self, ledger_dirs: Sequence[str]) -> Tree | None:
        """The entry names its run but no folder, so that both can be moved."""
        if not (segment := segment_of(self.entry)):
            return None
        for store in self._stores(ledger_dirs):
            for tree in filter(None, (tree_in(folder, segment.run) for folder in (store.child(segment.run), store))):
                tree.chosen = next((branch for branch in tree.branches if branch.segment == segment), None)
                if tree.chosen:
                    return tree
        return None

    def _stores(self, ledger_dirs: Sequence[str]) -> Iterator[Folder]:
        given, above = list(map(Folder, ledger_dirs)), [self.place.parent]
        while len(above[-1].parent.root) < len(above[-1].root):
            above.append(above[-1].parent)
        # A ledger of the same run may have been copied along with each checkpoint, so the nearest comes first.
        for folder in (*given, *above, Folder(".")):
            yield folder.child(DEFAULT_FOLDER)
            if folder in given:
                yield folder
        for folder in above[:2]:
            yield from (child for child in folder.children() if child.fs.isdir(child.root))


def _load(place: Folder) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with place.fs.open(place.root, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)


def _require_whole(checkpoint: Checkpoint) -> None:
    """Reads each part that the commands use, so that damage shows here."""
    _ = checkpoint.position
    for rank, own in checkpoint.ranks.items():
        now = own["now"]
        _ = place_of(checkpoint.entry, rank), now["generators"]["states"], now["data"]["keys"]
        _ = own["environment"].items(), now["tensors"].items(), [part["tags"] for part in now["digests"].values()]


def load_checkpoint(place: Folder) -> Checkpoint:
    try:
        contents = _load(place.child(SHARDED_FILE) if place.fs.isdir(place.root) else place)
    except PermissionError as error:
        raise CannotTellError(f"cannot read {place}: {error.strerror}.") from error
    except Exception as error:  # a damaged file fails in any way
        if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
            raise CannotTellError(
                f"{place} holds a {name[1]}, which torch.load refuses with weights_only=True, as loading it could "
                "run code. Keep such objects out of checkpoints, or give the run's ledger folder instead."
            ) from error
        raise CannotTellError(
            f"{place} is damaged, or is neither a checkpoint nor a ledger ({type(error).__name__} in torch.load). "
            "Give a whole .ckpt file, or the folder that holds the ledger."
        ) from error
    try:
        entry = entry_in(contents, place) if isinstance(contents, dict) else None
        if entry:
            checkpoint = Checkpoint(place, contents, entry)
            _require_whole(checkpoint)
            return checkpoint
    except RuntimeError as error:
        raise CannotTellError(str(error)) from error
    except (LookupError, TypeError, AttributeError, StopIteration) as error:
        raise CannotTellError(f"the lightning_det entry of {place} is damaged. Use another checkpoint.") from error
    raise CannotTellError(
        f"{place} is a foreign checkpoint: it was saved without lightning_det, or with the weights only, so it has no "
        "fingerprints and no ledger. Train with the Deterministic() callback and save full checkpoints."
    )
