"""Whether the tensors in a checkpoint still match the fingerprints that were taken when it was saved.

A checkpoint holds one tag for each live tensor, made of its name and its digest. So a stored tensor is intact if its
tag is there. It has been altered if its tag is not, while one of the checkpoint's is left over.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch

from lightning_det.core.entry import Snapshot
from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.diagnose.phrases import counted, some
from lightning_det.diagnose.stored.checkpoints import Checkpoint
from lightning_det.diagnose.stored.shards import stored_shards
from lightning_det.hashing import fingerprint, leaves
from lightning_det.ledger.state_digests import tag_of
from lightning_det.ledger.tensors import without_wrappers


def stored_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    contents = checkpoint.contents
    # Lightning's WeightAveraging stores the average as the model, and the live weights beside it.
    state = contents.get("current_model_state") or contents.get("state_dict", {})
    for name, value in stored_shards(checkpoint.place) if checkpoint.is_sharded else state.items():
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
            yield without_wrappers(name), value


def stored_digests(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """The digests of the weights and the optimizers' state as they are in the file. A sharded tensor has several."""
    found: dict[str, list[int]] = {}
    states = leaves([item.get("state") for item in checkpoint.contents.get("optimizer_states", [])], "optimizer_states")
    try:
        for name, value in chain(stored_weights(checkpoint), zip(states.names, states.values, strict=True)):
            found.setdefault(name, []).append(fingerprint(value))
    except Exception as error:  # a damaged shard can raise any exception
        raise CannotTellError(f"the tensors in {checkpoint.place} cannot be read ({error!r}).") from error
    return {name: sorted(digests) for name, digests in found.items()}


def verify_weights(checkpoint: Checkpoint, ledger_names: set[str]) -> dict[str, Any]:
    """`ledger_names` are the names of the run's tensors, if known. They tell an altered tensor from an added one."""
    snapshots = [own["now"] for own in checkpoint.ranks.values()]
    are_shards = _are_of_shards(snapshots)
    parameters = checkpoint.tags("param")
    known_tags = parameters | checkpoint.tags("buffer")
    # The entry has its own copy of what differs by rank, or of what a resume goes back to.
    copies = [
        (name, value) for each in snapshots for (kind, name), value in each["tensors"].items() if kind != "optimizer"
    ]
    shared = checkpoint.entry["outside_tensors"] or {}
    copies += [(name, value) for (_, name), value in shared.items()]
    superseded = {name for _, name in snapshots[0]["tensors"]}
    found = set()
    intact = dict[str, None]()
    untagged = dict[str, Any]()
    memory = set()
    try:
        for is_copy, tensors in ((True, copies), (False, stored_weights(checkpoint))):
            for name, value in tensors:
                tags = {tag_of(name, fingerprint(value))}
                if are_shards and not tags <= known_tags and not checkpoint.is_sharded and value.dim():
                    tags = {tag_of(name, fingerprint(shard)) for shard in value.chunk(len(snapshots))}
                if tags <= known_tags:
                    found |= tags
                    intact[name] = None
                    memory.add(None if checkpoint.is_sharded else _memory_of(value))
                elif is_copy or name not in superseded:
                    untagged[name] = _memory_of(value)
    except Exception as error:  # a damaged shard can raise any exception
        return _verdict("unknown", f"the stored tensors cannot be read ({type(error).__name__}: {error})")
    # A tied weight is stored under each of its names, and tagged under the first.
    unknown = [name for name, place in untagged.items() if place not in memory]
    may_be_tagged = bool(not ledger_names and known_tags - found)
    if may_be_tagged and unknown and checkpoint.is_of_transformers:  # it stores some tensors under other names
        return _verdict("unknown", f"without the ledger, it is unknown whether {some(unknown)} were altered or renamed")
    altered = [name for name in untagged if name in ledger_names or (may_be_tagged and name in unknown)]
    if altered and are_shards and not parameters & found:
        return _verdict("unknown", "the ranks fingerprinted shards that are split differently from the stored tensors")
    if not are_shards:
        altered += _altered_optimizer_state(checkpoint, [*intact, *untagged, *sorted(ledger_names - intact.keys())])
    if altered:
        return _verdict("different", f"do not match their fingerprints: {some(altered)}", altered)
    if may_be_tagged and untagged:
        return _verdict("unknown", f"without the ledger, it is unknown whether {some(list(untagged))} should be tied")
    if not intact:
        return _verdict("unknown", "none of the fingerprinted tensors is stored under its name")
    reason = f"match their fingerprints ({counted(len(intact), 'tensor')})"
    if (absent := len(parameters - found)) and not are_shards:
        reason += f"; the checkpoint leaves out {counted(absent, 'parameter')}"
    return _verdict("same", reason + (f"; without a fingerprint: {some(unknown)}" if unknown else ""))


def _are_of_shards(snapshots: list[Snapshot]) -> bool:
    """Whether the ranks fingerprinted shards. Replicas that differ would each have a copy in the entry."""
    differ = any(each["digests"].get("param") != snapshots[0]["digests"].get("param") for each in snapshots)
    return differ and not any(kind == "param" for each in snapshots for kind, _ in each["tensors"])


def _verdict(verdict: str, reason: str, names: list[str] | None = None) -> dict[str, Any]:
    return {"verdict": verdict, "reason": reason, "names": names or []}


def _memory_of(tensor: torch.Tensor) -> Any:
    return (tensor.data_ptr(), tensor.shape) if tensor.layout == torch.strided else id(tensor)


def _altered_optimizer_state(checkpoint: Checkpoint, names: list[str]) -> list[str]:
    """An optimizer stores its state by number, so each entry is tried with each name, the likeliest first."""
    known_tags = checkpoint.tags("optimizer")
    found = set()
    untagged = []
    for own in checkpoint.ranks.values():
        copies = own["now"]["tensors"].items()
        found |= {tag_of(name, fingerprint(value)) for (kind, name), value in copies if kind == "optimizer"}
    optimizers = checkpoint.contents.get("optimizer_states", [])
    count = sum(len(group["params"]) for optimizer in optimizers for group in optimizer.get("param_groups", []))
    names = names + [f"optimizer parameter {number}" for number in range(count)]
    at = 0
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.get("state", {}).items():
            for key, value in state.items() if isinstance(state, dict) else ():
                inside = leaves(value, str(key))
                for path, leaf in zip(inside.names, inside.values, strict=True):
                    digest = leaf if isinstance(leaf, int) else fingerprint(leaf)
                    turns = (turn % len(names) for turn in range(at, at + len(names)))
                    tags = ((turn, tag_of(f"{names[turn]}.{path}", digest)) for turn in turns)
                    unused = ((turn, tag) for turn, tag in tags if tag in known_tags and tag not in found)
                    at, tag = next(unused, (at, ""))
                    found.add(tag)
                    if not tag:
                        untagged.append(f"optimizer_states[{number}]['state'][{index!r}].{path}")
    return untagged if known_tags - found else []
