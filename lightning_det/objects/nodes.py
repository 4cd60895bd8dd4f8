"""Describes objects as a graph of nodes, within a bound on the work, and without keeping any object alive."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from lightning_det.objects import contents
from lightning_det.objects.contents import digest_of_parts
from lightning_det.objects.holders import ABSENT, is_array, is_client, is_holder, members_of
from lightning_det.objects.members import (
    SAMPLE_SIZE,
    SCALARS,
    attributes_of,
    builtin_base,
    first_items,
    items_of,
    length_of,
    sample_of,
)
from lightning_det.objects.orders import keys_of, positions_of
from lightning_det.objects.owners import is_users_class

# The walk takes this many values from each root. A container or an array that needs more than half of what is left is
# known by its length and a sample. The layers of a model cost nothing.
BOUND = 10_000
_BYTES_OF_A_VALUE = 16 * 2**10
_VALUES_OF_A_RECORD = 16
_LONGEST_HASHED = 2**20
_DEEPEST = 32
# How many levels of a start value are compared. Deeper levels mostly lead into the rest of the program.
DEPTH_OF_A_START = 3

Form = Literal["scalar", "array", "leaf", "sequence", "dict", "object"]


@dataclass(slots=True, eq=False)
class Node:
    """One value as it was when it was described. An object that lay in several places has one node."""

    form: Form
    kind: type
    identity: int
    summary: Any = None  # a scalar itself, the digest of an array or a leaf, the length of a container
    children: dict[Any, "Node"] = field(default_factory=dict)
    is_sampled: bool = False  # the bound allowed only a sample of its contents, or none of them
    reference: Callable[[], Any] | None = None  # a weak reference, where the class allows one
    keys: np.ndarray | None = None  # a number for each item or row, by which a shuffle is recognized
    layout: tuple[Any, ...] | None = None  # an array's shape and dtype
    version: int | None = None  # see `version_of`
    attributes: int = 0  # the digest of the attributes that a container's subclass has beside its items
    has_tensors: bool = False  # True for a module or an optimizer that the host does not save

    def stands_for(self, value: Any) -> bool:
        """Whether the node describes this very object. A new list or dict at the old address passes too."""
        if self.reference:
            return value is not None and self.reference() is value
        return self.identity == id(value) and self.kind is type(value)

    def children_in(self, value: Any) -> dict[Any, Any]:
        """The children that `value` has now, chosen as this node's were."""
        if self.form == "object":
            return members_of(value, with_tensors=self.has_tensors)
        return sample_of(value) if self.is_sampled else items_of(value)

    def still_among(self, children: dict[Any, Any]) -> dict[Any, Any]:
        """Finds this node's former children among the present ones, and returns them by their former keys."""
        by_id = {id(item): item for item in children.values()}
        found = {}
        for key, child in self.children.items():
            candidate = by_id.get(child.identity)
            if child.form == "scalar" or not child.stands_for(candidate):
                continue
            if children.get(key) is candidate or self._may_have_moved(child, candidate):
                found[key] = candidate
        return found

    def _may_have_moved(self, child: "Node", value: Any) -> bool:
        """A new list or dict often gets the address of a freed one, so the address alone does not show a move."""
        if child.reference or child.form not in ("sequence", "dict"):
            return True
        if child.summary and (self.form == "sequence" or child.is_sampled):  # a shuffle moves every item
            return True
        return not {each.identity for each in child.children.values()}.isdisjoint(map(id, items_of(value).values()))

    def order_in(self, sequence: Any) -> np.ndarray | None:
        """The former positions of the sequence's items or rows, or None unless all of them were this node's."""
        if self.keys is None or not 0 < len(sequence) <= len(self.keys):
            return None
        if self.form != "array" and id(sequence[-1]) not in self.keys:  # a quick way out for a long buffer
            return None
        order = positions_of(keys_of(sequence), self.keys)
        if order is None or self.form == "array":
            return order
        # An item that was freed may have left its address to a new one.
        described = np.flatnonzero(np.isin(order, list(self.children))).tolist()
        return order if all(self.children[order[number]].stands_for(sequence[number]) for number in described) else None

    def empty(self) -> None:
        self.summary = None
        self.keys = None
        self.children = {}

    @property
    def is_dataset(self) -> bool:
        return issubclass(self.kind, Dataset)

    def digest(self, depth: int = _DEEPEST, shown: Callable[[Any], Any] | None = None) -> int:
        """A digest that equal values share in any process. `shown` may replace each scalar before it is hashed."""
        return self._digest(depth, shown, set())

    def _digest(self, depth: int, shown: Callable[[Any], Any] | None, seen: set[int]) -> int:
        summary = shown(self.summary) if shown and self.form == "scalar" else self.summary
        if not self.children or not depth or id(self) in seen:
            return digest_of_parts(self.form, summary, self.attributes)
        seen.add(id(self))
        children = [
            (key if type(key) in SCALARS else None, node._digest(depth - 1, shown, seen))
            for key, node in self.children.items()
        ]
        return digest_of_parts(
            self.form, summary, self.attributes, sorted(children) if self.form == "object" else children
        )


def form_of(value: Any) -> Form:
    kind: type = type(value)
    if kind in SCALARS:
        return "scalar"
    if is_array(value):
        return "array"
    if base := builtin_base(kind):
        return "dict" if base is dict else "sequence"
    return "object" if is_holder(kind) else "leaf"


def version_of(value: Any) -> int | None:
    """Shows the changes that a sample misses, in this process only: a tensor's version, or a hash of all scalars."""
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else value._version
    is_hashed = builtin_base(type(value)) and 0 < length_of(value) <= _LONGEST_HASHED
    if is_hashed and type(first_items(value, 1)[0]) in SCALARS:
        with suppress(TypeError):  # a later item is a container
            return hash(tuple(first_items(value, _LONGEST_HASHED)))
    return None


def digest_of_attributes(container: Any) -> int:
    """For the user's subclass of a container. It leaves out objects, and items that a dict also shows as attributes."""
    attributes = attributes_of(container)
    if not attributes or attributes is container or not is_users_class(type(container)):
        return 0
    own = {name: item for name, item in attributes.items() if not (isinstance(container, dict) and name in container)}
    return digest_of(
        {name: item for name, item in own.items() if form_of(item) != "object" and not attributes_of(item)}
    )


class Describer:
    def __init__(self, known: dict[int, Node], of_host: Container[int] = (), *, with_keys: bool = True) -> None:
        """`known` maps ids to nodes, and gets the new nodes. `of_host` has the ids of what the host saves."""
        self._known = known
        self._of_host = of_host
        self._with_keys = with_keys
        self._left = BOUND
        self._unopened: dict[int, Any] = {}

    def claim(self, value: Any) -> Node:
        """Reserves a node for a root, so that the root gets a bound of its own even if another root leads to it."""
        node = self._node_for(value)
        if node.summary is None and node.form != "scalar":
            self._unopened[id(node)] = value
        return node

    def describe(self, value: Any) -> Node:
        """Breadth first, so that what lies near the root is never left out for what lies deep."""
        self._left = BOUND
        root = self.claim(value)
        waiting = deque([(root, self._unopened.pop(id(root)), 0)] if id(root) in self._unopened else [])
        while waiting:
            node, value, depth = waiting.popleft()
            with suppress(RuntimeError, LookupError):  # another thread has changed the value
                for key, item in self._open(node, value, depth).items():
                    is_new = type(item) not in SCALARS and id(item) not in self._known
                    node.children[key] = self._node_for(item)
                    if is_new:
                        waiting.append((node.children[key], item, depth + 1))
        return root

    def _node_for(self, value: Any) -> Node:
        kind: type = type(value)
        if kind in SCALARS:
            return Node("scalar", kind, id(value), value)
        if id(value) not in self._known:
            reference = weakref.ref(value) if kind.__weakrefoffset__ else None
            self._known[id(value)] = Node(form_of(value), kind, id(value), reference=reference)
        return self._known[id(value)]

    def _affords(self, cost: int) -> bool:
        """Whether the bound allows the whole value. Charges its cost if so, and else the cost of a sample."""
        is_whole = cost <= max(self._left // 2, SAMPLE_SIZE)
        self._left -= cost if is_whole else SAMPLE_SIZE
        return is_whole

    def _open(self, node: Node, value: Any, depth: int) -> dict[Any, Any]:
        """Fills the node, and returns its children."""
        if node.form == "leaf":
            node.summary = contents.digest_of_leaf(value)
        elif node.form == "array":
            self._fill_array(node, value)
        elif node.form == "object":
            return self._open_object(node, value, depth)
        else:
            return self._open_container(node, value, depth)
        return {}

    def _fill_array(self, node: Node, array: Any) -> None:
        if id(array) in self._of_host or not contents.is_readable(array):
            node.summary = 0
            return
        node.layout = contents.layout_of(array)
        node.version = version_of(array)
        node.is_sampled = not self._affords(contents.size_of(array) // _BYTES_OF_A_VALUE)
        node.summary = contents.digest_of_array(array, is_sampled=node.is_sampled)
        if self._with_keys and not node.is_sampled and has_rows(array):
            node.keys = keys_of(array)

    def _open_object(self, node: Node, holder: Any, depth: int) -> dict[Any, Any]:
        node.summary = node.kind.__name__
        is_module = issubclass(node.kind, nn.Module)
        node.is_sampled = depth >= _DEEPEST or is_client(holder) or (self._left <= 0 and not is_module)
        if node.is_sampled:
            return {}
        node.has_tensors = id(holder) not in self._of_host
        members = node.children_in(holder)
        self._left -= 0 if is_module else len(members)
        return members

    def _open_container(self, node: Node, container: Any, depth: int) -> dict[Any, Any]:
        node.summary = length_of(container)
        node.attributes = digest_of_attributes(container)
        if self._with_keys and node.form == "sequence" and node.summary > 1:
            node.keys = keys_of(container)
        if node.summary and (depth >= _DEEPEST or self._left <= 0):
            node.is_sampled = True
            return {}
        holds_records = any(form_of(item) in ("sequence", "dict", "object") for item in first_items(container, 1))
        cost = node.summary * _VALUES_OF_A_RECORD if holds_records and node.summary > SAMPLE_SIZE else node.summary
        node.is_sampled = not self._affords(cost)
        if node.is_sampled:
            node.version = version_of(container)
        return node.children_in(container)


def has_rows(array: Any) -> bool:
    is_plain = type(array) is np.ndarray or (type(array) is torch.Tensor and array.layout == torch.strided)
    return is_plain and array.ndim > 0 and len(array) > 1 and math.prod(array.shape) > 0


def digest_of(value: Any, of_host: Container[int] = ()) -> int:
    return 0 if value is ABSENT else node_of(value, of_host).digest()


def node_of(value: Any, of_host: Container[int] = ()) -> Node:
    """Describes one value by itself."""
    return Describer({}, of_host, with_keys=False).describe(value)
