"""Gives saved values back to the objects of another process, in place."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_det.objects import contents
from lightning_det.objects.baseline import Baseline, Change, Roots
from lightning_det.objects.clocks import READINGS
from lightning_det.objects.comparison import Comparison
from lightning_det.objects.holders import ABSENT, assign, child_of, is_array, is_holder
from lightning_det.objects.in_place import is_shared, refilled
from lightning_det.objects.members import builtin_base
from lightning_det.objects.nodes import Node, digest_of
from lightning_det.objects.orders import arranged, keys_of, positions_of
from lightning_det.objects.paths import Named, Path, name_of, path_to, step_to
from lightning_det.objects.plain import unpack
from lightning_det.objects.saving import Saved, settings_digest, start_digest, tag_of

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Spot(NamedTuple):
    """Where a path leads in this process."""

    keys: tuple[Any, ...]
    holder: Any
    node: Node | None
    value: Any  # the object that the baseline had there if it still exists, else what is there now


class Locator:
    """Follows a checkpoint's paths through this process's objects, as the baseline had them."""

    def __init__(self, baseline: Baseline, roots: Roots) -> None:
        self._baseline = baseline
        self._roots = roots
        self._spots: dict[Path, Spot] = {}
        self._keys: dict[int, dict[Any, Any]] = {}

    @cached_property
    def _survivors(self) -> dict[Node, Any]:
        return self._baseline.survivors(self._roots)

    def spot(self, path: Path) -> Spot:
        """Raises LookupError if the path's holder does not exist."""
        if path not in self._spots:
            self._spots[path] = self._child(self.spot(path[:-1]), path[-1]) if path[1:] else self._root(path[0])
        return self._spots[path]

    def _root(self, name: str) -> Spot:
        return Spot((name,), None, self._baseline.roots.get(name), self._roots[name])

    def _child(self, parent: Spot, step: Any) -> Spot:
        holder = parent.value
        base = builtin_base(type(holder))
        if not _fits(step, holder):
            raise LookupError(step)
        children = parent.node.children if parent.node else {}
        if base is dict and id(holder) not in self._keys:
            self._keys[id(holder)] = {step_to(key): key for key in (*children, *holder)}
        key = self._keys[id(holder)].get(step, ABSENT) if base is dict else step
        node = children.get(key)
        value = self._survivors[node] if node in self._survivors else child_of(holder, key)
        return Spot((*parent.keys, key), holder, node, value)

    def name(self, path: Path) -> str:
        """The path as a user writes it. A list's item or a dict's new one is named by its container, as more follow."""
        keys = self.spot(path).keys
        if type(path[-1]) is tuple and self.spot(path).node is None:
            return name_of(keys[:-1])
        while type(path[len(keys) - 1]) is int:
            keys = keys[:-1]
        return name_of(keys)

    def is_among(self, path: Path, named: Named) -> bool:
        with suppress(LookupError):
            for length in range(1, len(path) + 1):
                spot = self.spot(path[:length])
                if id(spot.value) in named.objects or spot.keys[-1] in named.keys.get(id(spot.holder), ()):
                    return True
        return False

    def value(self, path: Path) -> Any:
        """What is there now. Raises LookupError if the path's holder does not exist."""
        spot = self.spot(path)
        return spot.value if spot.holder is None else child_of(spot.holder, spot.keys[-1])

    def digest(self, path: Path) -> int | None:
        """The digest of the value that is there now, or None if the path leads nowhere."""
        with suppress(LookupError):
            return digest_of(self.value(path), self._baseline.of_host)
        return None


def _fits(step: Any, holder: Any) -> bool:
    """A dict takes the digest of a key, a sequence an index, and an object a name."""
    base = builtin_base(type(holder))
    if type(step) is tuple:
        return base is dict
    if type(step) is int:
        return base not in (None, dict)
    return base is None and is_holder(type(holder))


class _Assignment(NamedTuple):
    saved: Saved
    spot: Spot
    key: Any
    value: Any


class Restorer:
    def __init__(
        self, baseline: Baseline, roots: Roots, device: torch.device, tensors: Mapping[str, torch.Tensor] = {}
    ) -> None:
        self._baseline = baseline
        self._roots = roots
        self._device = device
        self._tensors = tensors
        self._locator = Locator(baseline, roots)
        self._restored: dict[Path, Any] = {}
        self.given: set[Path] = set()  # the places where the new job has begun with another value

    def restore(self, values: Iterable[Saved], *, whole: bool = True) -> list[Saved]:
        """Returns the values that were not restored, or that did not come out as they were saved.

        With `whole`, an object that lacks one of its values gets none of the others.
        """
        values = self._after_state_dicts([saved for saved in values if saved["path"][0] in self._roots])
        assignments = []
        left = []
        for saved in sorted(values, key=lambda saved: tag_of(saved) == "reference"):
            if assignment := self._prepared(saved):
                assignments.append(assignment)
            else:
                left.append(saved)
        lacking = [saved for saved in left if saved["path"] not in self.given or tag_of(saved) == "order"]
        incomplete = {saved.get("owner") for saved in self._not_back(lacking) if whole} - {None}
        orders = []
        for assignment in assignments:
            if assignment.saved.get("owner") in incomplete:
                left.append(assignment.saved)
                continue
            _carry_out(assignment)
            if tag_of(assignment.saved) == "order":
                orders.append(assignment.saved)
        for saved in left:
            if "empty" in saved:
                self._put_empty(saved)
        return left + self._not_back(orders)

    def _put_empty(self, saved: Saved) -> None:
        with suppress(LookupError):
            spot = self._locator.spot(saved["path"])
            key = self._key(saved, spot)
            if key is not ABSENT and (spot.value is ABSENT or spot.value is None):
                assign(spot.holder, key, unpack(saved["empty"]))

    def _key(self, saved: Saved, spot: Spot) -> Any:
        return unpack(saved["key"], self._device, self._resolve) if "key" in saved else spot.keys[-1]

    def _not_back(self, values: Iterable[Saved]) -> list[Saved]:
        return [each for each in values if "digest" in each and self._locator.digest(each["path"]) != each["digest"]]

    def restored(self, tag: str, values: Iterable[Saved]) -> list[Any]:
        """The objects that now hold the restored values with that tag."""
        return [
            self._restored[each["path"]] for each in values if tag_of(each) == tag and each["path"] in self._restored
        ]

    def _after_state_dicts(self, values: list[Saved]) -> list[Saved]:
        """Loads the values that are a `state_dict`, and returns the others."""
        state_dicts = [saved for saved in values if tag_of(saved) == "state_dict"]
        for saved in state_dicts:
            with suppress(Exception):  # the object's attributes are then reported as lost
                spot = self._locator.spot(saved["path"])
                if spot.node and settings_digest(spot.node) == saved["start"]:
                    spot.value.load_state_dict(unpack(saved["value"][1], self._device, self._resolve))
        if state_dicts:
            self._locator = Locator(self._baseline, self._roots)
        return [saved for saved in values if tag_of(saved) != "state_dict"]

    def _prepared(self, saved: Saved) -> _Assignment | None:
        """All values are made ready before any is assigned, since paths lead through the objects as they were built."""
        if "value" not in saved:
            return None
        with suppress(LookupError):  # the value lies in, or points at, something that this process lacks
            spot = self._locator.spot(saved["path"])
            if not self._began_alike(saved, spot):
                self.given.add(saved["path"])
                return None
            key = self._key(saved, spot)
            value = self._value(saved["value"])
            if key is not ABSENT and (spot.holder is not None or not saved.get("is_replaced")):
                is_in_place = not saved.get("is_replaced") and spot.value is not ABSENT
                self._restored[saved["path"]] = spot.value if is_in_place else value
                return _Assignment(saved, spot, key, value)
        return None

    def _began_alike(self, saved: Saved, spot: Spot) -> bool:
        if tag_of(saved) == "order":
            _, source, start, _ = saved["value"]
            return start is None or start_digest(self._locator.spot(source).node) == start
        if "start" not in saved:
            return True
        layout = contents.digest_of_parts(spot.node.layout) if spot.node else None
        return saved["start"] in (start_digest(spot.node), layout) or self._is_weights(spot.value)

    def _is_weights(self, value: Any) -> bool:
        """An average may begin as a copy of the weights. In a resume it copies the loaded ones, yet is no setting."""
        if not (isinstance(value, torch.Tensor) and contents.is_readable(value)):
            return False
        alike = (item for item in self._tensors.values() if item.shape == value.shape and type(item) in _PLAIN_TENSORS)
        return any(torch.equal(item.detach().to(value), value) for item in alike)

    def _value(self, packed: Any) -> Any:
        match packed:
            case tuple(("deleted",)):
                return ABSENT
            case tuple(("clock", name)):
                return READINGS[name]()
            case tuple(("order", source, _, positions)):
                return _in_order(self._locator.spot(source), unpack(positions, torch.device("cpu")).long().numpy())
        return unpack(packed, self._device, self._resolve)

    def _resolve(self, kind: str, where: Any, layout: Any = None) -> Any:
        if kind == "now":
            value = self._restored[where]
        else:
            value = self._tensors[where] if kind == "tensor" else self._at_start(where)
        if not layout:
            return value
        requires_grad, *view = layout
        return (value if requires_grad else value.detach()).as_strided(*view)

    def _at_start(self, path: Path) -> Any:
        spot = self._locator.spot(path)
        value = spot.node.summary if spot.node and spot.node.form == "scalar" else spot.value
        if value is ABSENT:
            raise LookupError(path)
        return value


def _in_order(source: Spot, positions: np.ndarray) -> Any:
    """The source may have been shuffled in this process too, so its items are found by their keys."""
    if source.node is None or source.node.keys is None or source.value is ABSENT:
        raise LookupError(source.keys)
    found = positions_of(source.node.keys[positions], keys_of(source.value))
    if found is None:
        raise LookupError(source.keys)
    return arranged(source.value, found)


def _carry_out(assignment: _Assignment) -> None:
    """What the run changed in place is changed in place, so that its aliases and views follow."""
    saved, spot, key, value = assignment
    is_pointer = tag_of(saved) == "reference"
    is_order = tag_of(saved) == "order"
    if is_order and not is_array(value) and not saved.get("is_replaced") and builtin_base(type(spot.value)):
        spot.value.clear()
        spot.value.extend(value)
        value = spot.value
    elif not is_pointer and (not saved.get("is_replaced") or is_shared(spot.value)):
        value = refilled(spot.value, value, deep=False)
    if spot.holder is not None and (saved.get("is_replaced") or value is not spot.value):
        with suppress(TypeError):  # a tuple's item cannot be set, so the tuple is saved whole too
            assign(spot.holder, key, value)


def not_among(values: list[Saved], changes: Iterable[Change]) -> list[Change]:
    """The changes that the checkpoint does not have. A value with only a digest covers all changes inside it."""
    saved = {each["path"] for each in values}
    left_out = {each["path"] for each in values if "value" not in each}

    def is_saved(path: Path) -> bool:
        return path in saved or any(path[:length] in left_out for length in range(1, len(path)))

    return [change for change in changes if not is_saved(path_to(change.place))]


def take_back(comparison: Comparison, changes: Iterable[Change]) -> None:
    """Undoes the changes as far as a baseline can: it knows scalars, orders, and the objects that still exist."""
    successors: dict[Node, Any] = {}
    for change in changes:
        node = change.node
        holder = comparison.holder_of(change)
        if holder is not None and (node is None or node.form == "scalar"):
            assign(holder, change.place.key, node.summary if node else ABSENT)
        elif node and node.form in ("sequence", "dict") and not change.is_replaced and node.kind is not tuple:
            _take_back_items(node, change.value)
        elif holder is not None and node and node.reference and node.reference() is not None:
            assign(holder, change.place.key, node.reference())
        elif holder is not None and node and node.kind in (list, dict) and type(change.value) is node.kind:
            is_second_name = comparison.compared.get(node) is change.value and change.place != comparison.places[node]
            if not is_second_name:
                successors[node] = change.value.copy()  # another place may hold the value itself too
                _take_back_items(node, successors[node])
            assign(holder, change.place.key, successors.get(node, change.value))


def _take_back_items(node: Node, container: Any) -> None:
    scalars = [child.summary for child in node.children.values() if child.form == "scalar"]
    if len(scalars) == node.summary:
        refilled(container, dict(zip(node.children, scalars, strict=True)) if node.form == "dict" else scalars)
    elif node.keys is not None and (found := positions_of(node.keys, keys_of(container))) is not None:
        refilled(container, arranged(container, found), deep=False)
