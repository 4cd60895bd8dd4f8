"""Finds the parts of a hand-written loop's checkpoint, whose layout only the script knows."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_det.core.entry import ENTRY_KEY, LOOP_KEY
from lightning_det.hashing import fingerprint
from lightning_det.ledger.state_digests import tag_of
from lightning_det.ledger.tensors import without_wrappers

_DEEPEST = 3
_DDP_PREFIX = "module."


def _dicts_in(value: Any, depth: int = _DEEPEST) -> Iterator[dict[Any, Any]]:
    """From the top down, in the file's order. The loop's own state is not entered."""
    if isinstance(value, dict):
        yield value
    if depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key != LOOP_KEY:
                yield from _dicts_in(item, depth - 1)


def parts_of_loop(contents: Any) -> dict[str, Any] | None:
    """The entry and the optimizers under the keys of a Lightning checkpoint. None if the file has no loop's state."""
    tables = list(_dicts_in(contents))
    state = next((table[LOOP_KEY] for table in tables if LOOP_KEY in table), None)
    if state is None:
        return None
    optimizers = [table for table in tables if table.keys() >= {"state", "param_groups"}]
    return {ENTRY_KEY: state[1], "optimizer_states": optimizers}


def weights_of_loop(contents: Any, parameter_tags: set[str]) -> dict[str, Any]:
    """The dict with the most tensors that have a parameter's name and fingerprint. An average has only the names."""
    best: dict[str, Any] = {}
    most = 0
    for table in _dicts_in(contents):
        tensors = {name: item for name, item in table.items() if type(name) is str and isinstance(item, torch.Tensor)}
        digests = {name: fingerprint(tensor) for name, tensor in tensors.items()}
        for prefix in ("", _DDP_PREFIX):
            tags = {tag_of(without_wrappers(name).removeprefix(prefix), digest) for name, digest in digests.items()}
            if len(tags & parameter_tags) > most:
                most = len(tags & parameter_tags)
                best = {without_wrappers(name).removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return best
