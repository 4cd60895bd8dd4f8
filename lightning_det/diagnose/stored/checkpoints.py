"""Loads a checkpoint without running any code from it, and finds its ledger."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from lightning_det.core.entry import ENTRY_FILE, ENTRY_KEY, STATE_FILE, Entry, RankEntry, entry_in, place_of, segment_of
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.stored.inert import load_inertly, stand_in_within
from lightning_det.diagnose.stored.ledgers import Folder, Tree, tree_in
from lightning_det.diagnose.stored.loops import parts_of_loop, weights_of_loop
from lightning_det.diagnose.stored.transformers import tensors_in
from lightning_det.ledger.state_digests import stored_tags
from lightning_det.ledger.store import DEFAULT_FOLDER, PRIVATE_FOLDER

# The file of a sharded checkpoint in which Lightning puts everything but the tensors.
SHARDED_FILE = "meta.pt"


@dataclass
class Checkpoint:
    place: Folder
    contents: dict[str, Any]
    entry: Entry
    is_of_loop: bool = False
    is_of_transformers: bool = False

    @property
    def is_sharded(self) -> bool:
        return not self.is_of_transformers and self.place.fs.isdir(self.place.root)

    @property
    def ranks(self) -> dict[int, RankEntry]:
        """A save after an exception has the state of one rank only."""
        return {rank: own for rank, own in enumerate(self.entry["ranks"]) if own}

    @property
    def next_batch(self) -> int:
        """Of a checkpoint that points at a ledger."""
        assert self.entry["ledger"]
        return self.entry["ledger"]["batch"]

    @property
    def position(self) -> dict[str, Any]:
        saved = next(iter(self.ranks.values()))["now"]["position"]
        if self.is_of_loop:
            return {
                "step": saved["step"],
                "epoch": saved["epoch"],
                "batches": saved["step"],
                "batches_in_epoch": saved["batches_in_pass"],
                "phase": "inside a pass" if saved["is_in_pass"] else "outside any pass",
            }
        if self.is_of_transformers:
            return {
                "step": saved["steps"],
                "epoch": saved["epoch"],
                "batches": saved["steps"],
                "batches_in_epoch": saved["steps_in_epoch"],
                "phase": "after an epoch" if saved["left"] == "nothing" else "after a step",
            }
        batches = saved["progress"]["epoch_loop.batch_progress"]
        return {
            "step": self.contents.get("global_step"),
            "epoch": self.contents.get("epoch"),
            "batches": batches["total"]["ready"],
            "batches_in_epoch": batches["current"]["ready"],
            "phase": saved["phase"],
        }

    @property
    def generators(self) -> list[str]:
        now = next(iter(self.ranks.values()))["now"]
        data = now["data"]
        keys = [loader["keys"] for loader in data.values()] if self.is_of_loop else data["keys"].values()
        return [*now["generators"]["states"], *(name for stored in keys for name in stored["keys"])]

    def tags(self, kind: str) -> set[str]:
        """Each is made of the name and the digest that a tensor of that kind had on some rank."""
        return {tag for own in self.ranks.values() for tag in stored_tags(own["now"]["digests"], kind)}

    def ledger(self, ledger_dirs: Sequence[str]) -> Tree | None:
        """The entry names its run but no folder, so that the checkpoint and the ledger can be moved."""
        if not (segment := segment_of(self.entry)):
            return None
        for store in self._stores(ledger_dirs):
            for folder in (store.child(segment.run), store):
                if not (tree := tree_in(folder, segment.run)):
                    continue
                tree.chosen = next((branch for branch in tree.branches if branch.segment == segment), None)
                if tree.chosen:
                    return tree
        return None

    def _stores(self, ledger_dirs: Sequence[str]) -> Iterator[Folder]:
        given = list(map(Folder, ledger_dirs))
        above = [self.place.parent]
        while len(above[-1].parent.root) < len(above[-1].root):
            above.append(above[-1].parent)
        # A ledger of the same run may have been copied along with each checkpoint, so the nearest comes first.
        for folder in (*given, *above, Folder(".")):
            yield folder.child(DEFAULT_FOLDER)
            yield folder.child(PRIVATE_FOLDER)
            if folder in given:
                yield folder
        for folder in above[:2]:
            yield from (child for child in folder.children() if child.fs.isdir(child.root))


def read_contents(place: Folder, *, trust: bool = False, device: str = "cpu") -> Any:
    """Without `trust`, what `weights_only=True` refuses comes back as stand-ins. "meta" reads no tensor's data."""
    place = place.child(SHARDED_FILE) if place.fs.isdir(place.root) else place
    with warnings.catch_warnings(), place.fs.open(place.root, "rb") as file:
        warnings.simplefilter("ignore")
        if trust:
            return torch.load(file, map_location=device, weights_only=False)
        with suppress(pickle.UnpicklingError):
            return torch.load(file, map_location=device, weights_only=True)
        file.seek(0)
        return load_inertly(file, device)


def untrusted(place: object, kind: str) -> str:
    return (
        f"{place} holds a {kind} in a part that is needed here, and loading it could run code, so torch.load refuses "
        "it with weights_only=True. If you trust the file, pass --trust."
    )


def _compared_parts(contents: dict[str, Any]) -> list[Any]:
    """The parts that `diff` and `show` read, in which a stand-in would give a wrong answer."""
    parts = [contents.get(ENTRY_KEY)]
    parts += [item.get("state") if isinstance(item, dict) else item for item in contents.get("optimizer_states", [])]
    for key in ("state_dict", "current_model_state"):
        table = contents.get(key)
        if isinstance(table, dict):
            parts += [value for name, value in table.items() if not name.endswith("_extra_state")]
        else:
            parts.append(table)
    return parts


def _require_whole(checkpoint: Checkpoint) -> None:
    """Reads each part that the commands use, so that damage shows here."""
    _ = checkpoint.position, checkpoint.entry["branches"]
    for rank, own in checkpoint.ranks.items():
        now = own["now"]
        _ = place_of(checkpoint.entry, rank), checkpoint.generators
        _ = own["environment"].items(), now["tensors"].items(), [part["tags"] for part in now["digests"].values()]


def load_checkpoint(place: Folder, *, trust: bool = False, device: str = "cpu") -> Checkpoint:
    if place.name == ENTRY_FILE and STATE_FILE in place.parent.listing():
        place = place.parent
    files = place.listing() if place.fs.isdir(place.root) else []
    if ENTRY_FILE in files and STATE_FILE not in files:
        raise CannotTellError(f"{place} is half written: it lacks {STATE_FILE}. Give the checkpoint before it.")
    if STATE_FILE in files and ENTRY_FILE not in files:
        raise CannotTellError(
            f"{place} is a foreign checkpoint: it was saved without lightning_det, or with save_only_model, so it "
            "has no fingerprints and no ledger. Call lightning_det.attach(trainer) before you train."
        )
    try:
        contents = read_contents(place.child(ENTRY_FILE) if ENTRY_FILE in files else place, trust=trust, device=device)
        if ENTRY_FILE in files and device != "meta":
            contents |= tensors_in(place)
    except PermissionError as error:
        raise CannotTellError(f"cannot read {place}: {error.strerror}.") from error
    except Exception as error:  # a damaged file can raise any exception
        if trust and isinstance(error, ImportError | AttributeError):
            raise CannotTellError(
                f"{place} holds an object whose class cannot be imported ({error}). Put its module on PYTHONPATH."
            ) from error
        raise CannotTellError(
            f"{place} is damaged, or is neither a checkpoint nor a ledger ({type(error).__name__} in torch.load). "
            "Give a whole .ckpt file, or the folder that holds the ledger."
        ) from error
    try:
        whole = contents
        of_loop = None if isinstance(whole, dict) and ENTRY_KEY in whole else parts_of_loop(whole)
        contents = of_loop or whole
        is_ours = isinstance(contents, dict) and ENTRY_KEY in contents
        if is_ours and device != "meta" and (kind := stand_in_within(_compared_parts(contents))):
            raise CannotTellError(untrusted(place, kind))
        if is_ours and (entry := entry_in(contents, place)):
            checkpoint = Checkpoint(
                place, contents, entry, is_of_loop=bool(of_loop), is_of_transformers=ENTRY_FILE in files
            )
            _require_whole(checkpoint)
            if of_loop and device != "meta":
                contents["state_dict"] = weights_of_loop(whole, checkpoint.tags("param"))
            return checkpoint
    except RuntimeError as error:
        raise CannotTellError(str(error)) from error
    except (LookupError, TypeError, AttributeError, StopIteration) as error:
        raise CannotTellError(f"the lightning_det entry of {place} is damaged. Use another checkpoint.") from error
    if of_loop:
        raise CannotTellError(f"{place} holds the state of a loop that had not been entered. Give a later checkpoint.")
    kind = stand_in_within(contents)
    raise CannotTellError(
        f"{place} is a foreign checkpoint: it was saved without lightning_det, or with the weights only, so it has no "
        "fingerprints and no ledger. Train with the Deterministic() callback and save full checkpoints, or "
        "save a loop's state_dict()."
        + (f" It holds a {kind}, which weights_only=True refuses, and which was not loaded." if kind else "")
    )
