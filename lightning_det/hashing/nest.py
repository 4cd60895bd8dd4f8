"""A batch, or any other nest, flattened into named tensors and digests."""

import enum
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_det.hashing.atoms import LITERAL_TYPES, digest_array, digester_for, enum_label
from lightning_det.hashing.attributes import contents, has_hidden_state
from lightning_det.hashing.class_caches import per_class
from lightning_det.hashing.definition import combine, digest_header, digest_text
from lightning_det.hashing.host import digest_on_host

# A longer container that holds no tensor becomes one leaf.
_MAX_NAMED_ITEMS = 16
_MAX_DEPTH = 64
# An object is walked again wherever it appears, so that sharing does not change a digest. In a densely linked graph
# that would never end.
_MAX_REVISITS = 20_000
_TENSOR = frozenset({Tensor})
_TEXT = frozenset({str})


@dataclass
class Leaves:
    names: list[str]
    values: list[Tensor | int]  # An int is a finished digest.
    opaque: list[str]  # Objects that count by their type alone, as in "batch.meta (Foo)".
    structure: int  # A digest of the names and of the containers' types.


def leaves(value: object, name: str) -> Leaves:
    """Flatten a nest, naming each leaf as the user would reach it from ``name``. Never raises or warns."""
    kind = type(value)
    if kind in (list, tuple, dict):
        nest: Any = value
        items = list(nest.values() if kind is dict else nest)
        keys = tuple(nest) if kind is dict else range(len(items))
        if items and _TENSOR.issuperset(map(type, items)) and (kind is not dict or _TEXT.issuperset(map(type, keys))):
            flat = _flat_nest(kind, keys, name)
            return Leaves(list(flat.names), list(map(items.__getitem__, flat.order)), [], flat.structure)
    return _walked(value, name)


def _walked(value: object, name: str) -> Leaves:
    walk = _Walk()
    walk.visit(value, name)
    return Leaves(walk.names, walk.values, walk.opaque, digest_text("\n".join(walk.outline)))


class _StandIn:
    """A leaf in the place of a tensor. Making a real one would show as an operator to whoever traces the step."""


class _FlatNest(NamedTuple):
    names: list[str]
    order: list[int]
    structure: int


@functools.lru_cache(maxsize=256)
def _flat_nest(kind: type, keys: Sequence[Any], name: str) -> _FlatNest:
    """Most batches are one container of tensors, with the same keys in every step. Such a one is walked only once."""
    stand_ins = [_StandIn() for _ in keys]
    found = _walked(dict(zip(keys, stand_ins, strict=True)) if kind is dict else kind(stand_ins), name)
    positions = {id(stand_in): position for position, stand_in in enumerate(stand_ins)}
    return _FlatNest(found.names, [positions[id(leaf)] for leaf in found.values], found.structure)


class _Walk:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.values: list[Tensor | int] = []
        self.opaque: list[str] = []
        self.outline: list[str] = []  # Each container's kind and length, and the path to each child.
        self._ancestors: list[int] = []
        self._seen: dict[int, object] = {}  # Holds each object, so that its id is not reused.
        self._revisits = 0

    def visit(self, value: Any, name: str) -> None:
        mark = self._mark()
        try:
            _visitor_for(type(value))(self, value, name)
        except Exception:
            self._cut(mark)
            self.add_opaque(value, name)

    def add(self, value: Tensor | int, name: str) -> None:
        self.names.append(name)
        self.values.append(value)

    def add_opaque(self, value: object, name: str) -> None:
        self.opaque.append(f"{name} ({type(value).__name__})")
        self.add(digest_text(f"opaque {type(value).__name__}"), name)

    def add_container(self, value: object, name: str, kind: str, children: Sequence[tuple[str, Any]]) -> None:
        """Visit the children, each given with the text that leads to it from its container."""
        if not children:
            self.add(digest_text(f"empty {kind}"), name)
        elif self._enter(value, name):
            mark = self._mark()
            self.outline.append(f"{kind} {len(children)}")
            try:
                for path, child in children:
                    self.outline.append(path)
                    self.visit(child, name + path)
            finally:
                self._ancestors.pop()
            if len(children) > _MAX_NAMED_ITEMS and all(type(leaf) is int for leaf in self.values[mark[0] :]):
                self.add(self._fold(mark), name)

    def add_sequence(self, value: Any, name: str) -> None:
        kind = "tuple" if isinstance(value, tuple) else "deque" if isinstance(value, deque) else "list"
        extra = _public_attributes(value)
        if len(value) > _MAX_NAMED_ITEMS and not extra and (digest := _digest_literals(kind, value)) is not None:
            self.add(digest, name)
        else:
            self.add_container(value, name, kind, _indexed(value) + _dotted(extra))

    def add_named_tuple(self, value: Any, name: str) -> None:
        children = [(f".{field}", item) for field, item in zip(value._fields, tuple.__iter__(value), strict=True)]
        self.add_container(value, name, type(value).__name__, children + _dotted(_public_attributes(value)))

    def add_mapping(self, value: Mapping[Any, Any], name: str) -> None:
        labelled: list[tuple[str, Any]] = []
        others: list[tuple[str, Any]] = []
        for position, (key, item) in enumerate(value.items()):
            if (label := _label(key)) is None:
                others += [(f".keys()[{position}]", key), (f".values()[{position}]", item)]
            else:
                labelled.append((f"[{label}]", item))
        # Other mappings keep the items themselves in attributes.
        extra = _public_attributes(value) if isinstance(value, dict) else {}
        extra = {key: item for key, item in extra.items() if key not in value or value[key] is not item}
        # Sorted, as a dict filled from a set has an order that varies with PYTHONHASHSEED.
        self.add_container(value, name, "mapping", sorted(labelled, key=itemgetter(0)) + others + _dotted(extra))

    def add_set(self, value: Iterable[Any], name: str) -> None:
        if not self._enter(value, name):
            return
        digests = []
        known = len(self.opaque)
        try:
            for member in value:
                mark = self._mark()
                self.visit(member, f"{name}{{...}}")
                digests.append(self._fold(mark))
        finally:
            self._ancestors.pop()
        self.opaque[known:] = sorted(set(self.opaque[known:]))
        self.add(combine([digest_text("set"), *sorted(digests)]), name)

    def add_array(self, value: np.ndarray, name: str) -> None:
        if isinstance(value, np.ma.MaskedArray):
            self.add_container(value, name, "masked", [(".data", value.data), (".mask", np.ma.getmaskarray(value))])
        elif value.dtype.hasobject:
            kind = f"objects {value.shape} {value.dtype.names}"
            self.add_container(value, name, kind, [(".flat", np.asarray(value).ravel().tolist())])
        else:
            self.add(digest_array(np.asarray(value)), name)

    def add_graph(self, value: Any, name: str) -> None:
        stores = [("" if store._key is None else f"[{_label(store._key)}]", store) for store in value.stores]
        children = [(f"{path}.{key}", item) for path, store in stores for key, item in store.items()]
        self.add_container(value, name, "graph", sorted(children, key=itemgetter(0)))

    def add_pandas(self, value: Any, name: str) -> None:
        """By the public interface, as pandas keeps its values in private objects that it rearranges when read."""
        kind = type(value).__name__
        if value.ndim == 2:
            columns = [(f".iloc[:, {number}]", column.to_numpy()) for number, (_, column) in enumerate(value.items())]
            self.add_container(value, name, kind, [(".columns", value.columns), (".index", value.index), *columns])
        else:
            labels = [(".index", value.index)] if hasattr(value, "iloc") else []
            self.add_container(value, name, kind, [*labels, (".to_numpy()", value.to_numpy())])

    def add_object(self, value: object, name: str) -> None:
        self.add_container(value, name, type(value).__name__, _dotted(contents(value)))

    def _enter(self, value: object, name: str) -> bool:
        """Step into a container, or add the leaf that stands for it and return False."""
        identity = id(value)
        if identity in self._ancestors:
            self.add(digest_header("cycle", [len(self._ancestors) - self._ancestors.index(identity)]), name)
            return False
        revisit = identity in self._seen
        self._revisits += revisit
        if len(self._ancestors) >= _MAX_DEPTH or (revisit and self._revisits > _MAX_REVISITS):
            self.add_opaque(value, name)
            return False
        self._seen[identity] = value
        self._ancestors.append(identity)
        return True

    def _mark(self) -> tuple[int, int]:
        return len(self.values), len(self.outline)

    def _cut(self, mark: tuple[int, int]) -> None:
        del self.names[mark[0] :], self.values[mark[0] :], self.outline[mark[1] :]

    def _fold(self, mark: tuple[int, int]) -> int:
        """Remove the leaves added since the mark and return their digest."""
        digests = [digest_text("\n".join(self.outline[mark[1] :]))]
        for leaf in self.values[mark[0] :]:
            digest = leaf if isinstance(leaf, int) else digest_on_host(leaf)
            if digest is None:
                raise TypeError("ordering a set by its tensors would wait for their device")
            digests.append(digest)
        self._cut(mark)
        return combine(digests)


@per_class
def _visitor_for(kind: type) -> Callable[[_Walk, Any, str], None]:
    if issubclass(kind, Tensor | _StandIn):
        return _Walk.add
    if digester := digester_for(kind):
        return lambda walk, value, name: walk.add(digester(value), name)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _Walk.add_named_tuple
    graph = getattr(sys.modules.get("torch_geometric.data.data"), "BaseData", ())
    tables = tuple(getattr(sys.modules.get("pandas"), name, ()) for name in ("Index", "Series", "DataFrame"))
    visitors: list[tuple[Any, Callable[[_Walk, Any, str], None]]] = [
        (tables, _Walk.add_pandas),
        ((list, tuple, deque), _Walk.add_sequence),
        (np.ndarray, _Walk.add_array),
        (graph, _Walk.add_graph),
        (Mapping, _Walk.add_mapping),
        ((set, frozenset), _Walk.add_set),
        (Iterator, _Walk.add_opaque),
    ]
    for kinds, visitor in visitors:
        if issubclass(kind, kinds):
            return visitor
    return _Walk.add_opaque if kind is object or has_hidden_state(kind) else _Walk.add_object


def _indexed(items: Iterable[Any]) -> list[tuple[str, Any]]:
    return [(f"[{index}]", item) for index, item in enumerate(items)]


def _dotted(named: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f".{key}", named[key]) for key in sorted(named)]


def _public_attributes(container: object) -> dict[str, Any]:
    """Return what a subclass adds to a built-in container. Private attributes are bookkeeping, as in a state dict."""
    if type(container) in (list, tuple, dict):
        return {}
    return {key: item for key, item in contents(container).items() if not key.startswith("_")}


def _digest_literals(kind: str, items: Iterable[Any]) -> int | None:
    if not LITERAL_TYPES.issuperset(map(type, items)):
        return None
    try:
        return digest_text(f"{kind} {list(items)!a}")
    except ValueError:
        return None  # An integer is too long to print.


def _label(key: object) -> str | None:
    """Return a key as the user would write it, or None if its repr might hold an address."""
    if type(key) in LITERAL_TYPES or type(key) is bytes:
        return repr(key)
    if isinstance(key, enum.Enum):
        return enum_label(key)
    if isinstance(key, np.integer | np.str_):
        return repr(key.item())
    if type(key) is tuple:
        labels = [label for item in key if (label := _label(item)) is not None]
        if len(labels) == len(key):
            return f"({', '.join(labels)}{',' if len(key) == 1 else ''})"
    return None
