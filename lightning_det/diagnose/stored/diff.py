"""`lightning-det diff`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_det.diagnose.outcome import Outcome
from lightning_det.diagnose.phrases import counted, some
from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.comparison import Comparison, compare, described
from lightning_det.diagnose.stored.ledgers import History, Tree
from lightning_det.diagnose.stored.paths import open_run
from lightning_det.diagnose.stored.sizes import sizes_of_differences
from lightning_det.diagnose.stored.weights import stored_digests
from lightning_det.ledger.record import KINDS, SEPARATE_KINDS, STEP, VALIDATION, When
from lightning_det.ledger.state_digests import StoredDigests, stored_tags


@dataclass
class _Side:
    path: str
    tree: Tree | None
    checkpoint: Checkpoint | None = None

    @property
    def environment(self) -> dict[str, Any]:
        if self.checkpoint:
            return next(iter(self.checkpoint.ranks.values()))["environment"]
        return self.tree.history().tip.environment if self.tree else {}


def diff(path_a: str, path_b: str, ledger_dirs: Sequence[str], *, trust: bool = False) -> Outcome:
    a = _Side(path_a, *open_run(path_a, ledger_dirs, trust=trust))
    b = _Side(path_b, *open_run(path_b, ledger_dirs, trust=trust))
    one = a.environment
    other = b.environment
    outcome: Outcome = {
        "verdict": "unknown",
        "a": {"path": a.path, "ledger": None, "branch": None},
        "b": {"path": b.path, "ledger": None, "branch": None},
        "environment": {
            name: [one.get(name), other.get(name)] for name in one | other if one.get(name) != other.get(name)
        },
        "steps": 0,
        "difference": None,
        "training_difference": None,
        "length": None,
        "sizes": [],
        "map": [],
        "problems": [],
        "notes": [],
    }
    comparison = _compare_ledgers(outcome, a.tree, b.tree) if a.tree and b.tree else Comparison()
    for side in (a, b):
        if not side.tree:
            outcome["problems"].append(f"the ledger of {side.path} is missing. Give its folder with --ledger-dir")
        else:
            outcome["problems"] += [text for text in side.tree.damaged_headers() if text not in outcome["problems"]]
    if a.checkpoint and b.checkpoint:
        _compare_checkpoints(outcome, a.checkpoint, b.checkpoint, comparison.caches)
        _add_sizes(outcome, a.checkpoint, b.checkpoint)
    if outcome["difference"] or outcome["length"]:
        outcome["verdict"] = "different"
    elif not outcome["problems"]:
        outcome["verdict"] = "same"
    return outcome


def _compare_ledgers(outcome: Outcome, *trees: Tree) -> Comparison:
    a = trees[0].history()
    b = trees[1].history()
    comparison = compare(a, b)
    outcome["steps"] = len(comparison.batches)
    outcome["map"] = _map(comparison)
    for key, finding in (("difference", comparison.first), ("training_difference", comparison.first_in_training)):
        outcome[key] = finding and described(finding)
    outcome["problems"] += dict.fromkeys(a.problems + b.problems)
    if len(a.tip.ranks) != len(b.tip.ranks):
        outcome["problems"].append("the runs have different numbers of ranks, so not all could be compared")
    if not comparison.batches and not outcome["problems"]:
        outcome["problems"].append("the ledgers have no training step in common")
    lengths = [_length(comparison, alone) for alone in comparison.unmatched]
    if lengths[0] != lengths[1] and not outcome["problems"]:  # a damaged ledger may only seem short
        outcome["length"] = dict(zip("ab", lengths, strict=True))
    for label, tree, history, alone in zip("ab", trees, (a, b), comparison.unmatched, strict=True):
        outcome[label] |= {"ledger": str(history.tip.folder), "branch": history.tip.label}
        outcome["notes"] += _notes(label.upper(), tree, history, sorted(alone))
    if comparison.idle:
        outcome["notes"].append(f"Generators that differ but were never drawn from: {some(sorted(comparison.idle))}.")
    if comparison.caches:
        outcome["notes"].append(f"Buffers that change their size were not compared: {some(sorted(comparison.caches))}.")
    return comparison


def _length(comparison: Comparison, alone: set[When]) -> int:
    """The number of batches that a run had trained on at its last record."""
    common = (batch for batch, _ in comparison.steps)
    return max([*common, *(when.batch for when in alone)], default=-1) + 1


def _notes(label: str, tree: Tree, history: History, alone: list[When]) -> list[str]:
    notes = []
    if len(tree.branches) > 1 and not tree.chosen:
        tip = history.tip
        name = f"{tip.label!r} ({tip.segment.name})" if tip.label else tip.segment.name
        notes.append(
            f"{label} has {len(tree.branches)} branches. This compares {name} and its ancestors; "
            "give a branch's folder for another."
        )
    for noun, moment in (("step", STEP), ("validation", VALIDATION)):
        if steps := [when.step for when in alone if when.moment == moment]:
            notes.append(
                f"Not compared: {counted(len(steps), noun)} that only {label} has (steps {steps[0]}-{steps[-1]})."
            )
    return notes


def _map(comparison: Comparison) -> list[dict[str, Any]]:
    """The spans of steps in which the same kinds differ. A validation counts with the batch before it."""
    batches: dict[int, tuple[int, dict[str, bool]]] = {}
    for (batch, _), (when, kinds) in sorted(comparison.steps.items()):
        batches.setdefault(batch, (when.step, {}))[1].update(kinds)
    spans: list[dict[str, Any]] = []
    for step, kinds in batches.values():
        look = {
            "same": [kind for kind in KINDS if kinds.get(kind) is False],
            "different": [kind for kind in KINDS if kinds.get(kind)],
        }
        if not spans or any(spans[-1][key] != value for key, value in look.items()):
            spans.append({"first_step": step, "last_step": step, "batches": 0, **look})
        spans[-1].update(last_step=step, batches=spans[-1]["batches"] + 1)
    return spans


def _differ(kind: str, a: StoredDigests, b: StoredDigests, caches: set[str]) -> bool:
    if kind == "buffer" and caches:  # a tag does not tell its name, so only the number of differing ones is known
        tags_a = stored_tags(a, kind)
        tags_b = stored_tags(b, kind)
        return max(len(tags_a - tags_b), len(tags_b - tags_a)) > len(caches)
    one = a.get(kind, {})
    other = b.get(kind, {})
    if kind not in SEPARATE_KINDS:
        return one.get("digest") != other.get("digest")
    return any(other.get("each", {}).get(name, digest) != digest for name, digest in one.get("each", {}).items())


def _add_sizes(outcome: Outcome, a: Checkpoint, b: Checkpoint) -> None:
    """The names in a difference are put in the same order, since the first few are all that the text shows."""
    if not outcome["difference"] or a.position["step"] != b.position["step"]:
        return
    outcome["sizes"] = sizes_of_differences(a, b)
    turns = {size["name"]: turn for turn, size in enumerate(outcome["sizes"])}
    for difference in filter(None, (outcome["difference"], outcome["training_difference"])):
        for names in (difference["names"], *difference["kinds"].values()):
            names.sort(key=lambda name: turns.get(name, len(turns)))


def _compare_checkpoints(outcome: Outcome, a: Checkpoint, b: Checkpoint, caches: set[str]) -> None:
    """Two checkpoints of the same step show a difference even where the ledgers are missing or too sparse to."""
    position = a.position
    if outcome["difference"] or position != b.position:
        return
    one = stored_digests(a)
    other = stored_digests(b)
    names = [name for name in one | other if one.get(name) != other.get(name)]
    where = {"step": position["step"], "epoch": position["epoch"], "batch_idx": position["batches_in_epoch"]}
    for rank in sorted(a.ranks.keys() & b.ranks.keys()):
        digests_a = a.ranks[rank]["now"]["digests"]
        digests_b = b.ranks[rank]["now"]["digests"]
        at_save = [kind for kind in KINDS if _differ(kind, digests_a, digests_b, caches)]
        kinds: dict[str, list[str]] = {"stored": names} if names else {}
        kinds |= {kind: [] for kind in at_save}
        if not kinds:
            continue
        found = {"rank": rank, "ranks": [rank], "kind": next(iter(kinds)), "names": names, "kinds": kinds}
        outcome["difference"] = outcome["training_difference"] = where | {"validation": False, "end": False} | found
        outcome["notes"].append(
            "This difference is between the checkpoints themselves. Their runs may have begun to differ earlier."
            if at_save
            else "The runs had equal fingerprints here, so a checkpoint was altered while or after it was saved."
        )
        return
    if outcome["problems"]:
        outcome["notes"].append("The checkpoints themselves hold equal weights and fingerprints.")
