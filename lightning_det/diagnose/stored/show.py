"""`lightning-det show`."""

from collections.abc import Iterable, Sequence
from typing import Any

from lightning_det.core.entry import place_of
from lightning_det.diagnose.outcome import Outcome, overall
from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.ledgers import Branch, Folder, Tree
from lightning_det.diagnose.stored.paths import open_path
from lightning_det.diagnose.stored.values import users_values
from lightning_det.diagnose.stored.weights import verify_weights
from lightning_det.ledger.reader import UnreadableError, find_reference
from lightning_det.ledger.record import STEP, Record
from lightning_det.ledger.store import Segment


class _RunFolder(Folder):
    """A store of one run, whatever its folder is called."""

    def path(self, segment: Segment, rank: int, file: str) -> str:
        return f"{self.root}/{segment.name}/rank{rank}/{file}"


def show(path: str, ledger_dirs: Sequence[str], *, trust: bool = False) -> Outcome:
    found = open_path(path, trust=trust)
    if isinstance(found, Checkpoint):
        return _show_checkpoint(path, found, found.ledger(ledger_dirs))
    runs = list(map(_run, found))
    problems = [problem for run in runs for problem in run["problems"]]
    return {"verdict": "unknown" if problems else "same", "type": "ledger", "path": path, "runs": runs}


def _show_checkpoint(path: str, checkpoint: Checkpoint, tree: Tree | None) -> Outcome:
    entry = checkpoint.entry
    own = next(iter(checkpoint.ranks.values()))
    weights = verify_weights(checkpoint, _names(tree.chosen, "param", "buffer") if tree and tree.chosen else set())
    flaws = (entry["inexact"], *(each["now"].get("inexact") for each in checkpoint.ranks.values()))
    return {
        "verdict": overall([weights["verdict"], "unknown" if tree and tree.damaged_headers() else "same"]),
        "type": "checkpoint",
        "path": path,
        "seed": entry["seed"],
        "position": checkpoint.position,
        "branch": next(reversed(entry["branches"]), None),
        "ranks": entry["world_size"],
        "generators": checkpoint.generators,
        "values": users_values(checkpoint.ranks.values()),
        "environment": own["environment"],
        "inexact": next(filter(None, flaws), None),
        "weights": weights,
        "verifiable": _verifiable(checkpoint, tree),
        "ledger": tree and _run(tree),
    }


def _verifiable(checkpoint: Checkpoint, tree: Tree | None) -> dict[str, Any]:
    """The steps that a resume would be compared with, on the rank that has the fewest."""
    if not tree:
        missing = "the ledger is missing. Give its folder with --ledger-dir"
        return _span([]) | {"problem": missing if checkpoint.entry["ledger"] else "the checkpoint points at no ledger"}
    spans = []
    for rank in checkpoint.ranks:
        place = place_of(checkpoint.entry, rank)
        try:
            reference = place and find_reference(_RunFolder(tree.folder.location), place)
            spans.append(_span(reference.records if reference else []))
        except UnreadableError as error:
            return _span([]) | {"problem": str(error)}
    return min(spans, key=lambda span: span["steps"]) | {"problem": None}


def _span(records: Iterable[Record]) -> dict[str, Any]:
    steps = [record.when.step for record in records if record.when.moment == STEP]
    return {"steps": len(steps), "first_step": min(steps, default=None), "last_step": max(steps, default=None)}


def _names(branch: Branch, *kinds: str) -> set[str]:
    layouts = {record.groups[kind].names for record in branch.records(0) for kind in kinds if kind in record.groups}
    return {name for names in layouts for name in names}


def _run(tree: Tree) -> dict[str, Any]:
    tip = tree.history().tip
    branches = [
        {
            "name": branch.segment.name,
            "branch": branch.label,
            "parent": (parent := tree.parent_of(branch)) and parent.segment.name,
            "from_batch": branch.first_batch,
            **min((_span(branch.records(rank)) for rank in branch.ranks), key=lambda span: span["steps"]),
            "resume": branch.verdict,
            "diverged": branch.has_diverged,
            "chosen": branch is tree.chosen,
        }
        for branch in tree.branches
    ]
    problems = [problem for branch in tree.branches for problem in branch.problems]
    return {
        "run": tree.run,
        "folder": str(tree.folder),
        "seed": tip.header.get("seed"),
        "ranks": len(tip.ranks),
        "every_n_steps": tip.header.get("every_n_steps"),
        "generators": sorted(_names(tip, "rng")),
        "environment": tip.environment,
        "branches": branches,
        "problems": list(dict.fromkeys(problems + tree.damaged_headers())),
    }
