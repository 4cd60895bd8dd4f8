"""The fingerprints that a checkpoint carries of the state it must give back."""

from typing import Any

import xxhash

from lightning_det.ledger.record import KINDS, group_of
from lightning_det.ledger.tensors import Named


def _tags(names: tuple[str, ...], digests: list[int]) -> list[str]:
    """Each covers a name and its digest, so the names themselves need no room in the checkpoint."""
    pairs = zip(names, digests, strict=True)
    return [xxhash.xxh3_64_hexdigest(name.encode(errors="backslashreplace"), digest)[:6] for name, digest in pairs]


def digests_to_store(state: dict[str, Named]) -> dict[str, Any]:
    return {
        kind: {"digest": group_of(kind, *named).digest, "tags": "".join(_tags(*named))} for kind, named in state.items()
    }


def differences_from_stored(stored: dict[str, Any], state: dict[str, Named]) -> dict[str, tuple[str, ...]]:
    """The kinds of `state` that do not match the stored digests, each with its names that do not."""
    live, differing = digests_to_store(state), {}
    # Wrong weights matter more than a wrong learning rate, and come first here.
    for kind in sorted(KINDS, key=lambda kind: kind == "lr"):
        if stored.get(kind, {}).get("digest") != live.get(kind, {}).get("digest"):
            tags = stored.get(kind, {}).get("tags", "")
            known = {tags[at : at + 6] for at in range(0, len(tags), 6)}
            names, digests = state.get(kind, ((), []))
            differing[kind] = tuple(
                name for name, tag in zip(names, _tags(names, digests), strict=True) if tag not in known
            )
    return differing
