"""The rule for what a checkpoint gets of a changed value: the value, an order, a reference, or only a digest."""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from pathlib import PurePath
from typing import Any, TypedDict

import numpy as np
import torch

from lightning_det.objects import contents
from lightning_det.objects.baseline import Change, Place
from lightning_det.objects.clocks import PROCESS_GUARD, clock_of
from lightning_det.objects.comparison import Comparison
from lightning_det.objects.holders import ABSENT, is_array, is_client
from lightning_det.objects.in_place import is_cell
from lightning_det.objects.members import NUMBERS, builtin_base
from lightning_det.objects.nodes import DEPTH_OF_A_START, Node, digest_of, form_of, has_rows
from lightning_det.objects.paths import Path, is_from_source, path_to, public_name_of
from lightning_det.objects.plain import NotPlainError, Packer, TooLargeError, pack
from lightning_det.objects.samples import SampleRule
from lightning_det.objects.search import is_private_rng

# The values may take this much of a checkpoint, plus twice the size of the model for averages of its weights.
BUDGET_BYTES = 64 * 2**20
_BYTES_OF_A_POSITION = 4


class Saved(TypedDict, total=False):
    """One changed value. Without `value`, the checkpoint has only its digest."""

    path: Path
    name: str  # the path as it is shown, without private keys
    digest: int
    start: int  # the digest of the value that the run began with, if the new job must begin with it too
    owner: Path  # the object that comes back whole or not at all
    key: Any  # the packed key, for a dict's new item
    value: Any  # packed, or tagged "order", "clock", "state_dict" or "deleted"
    empty: Any  # an empty container in place of one that is not saved, so that code which adds to it can run
    is_replaced: bool  # False if the value changed in place
    is_too_large: bool
    is_of_data: bool  # it lies in a sampler or a stream, which the loader restores
    is_handle: bool  # such as an open file, which a program opens again


def tag_of(saved: Saved) -> str | None:
    value = saved.get("value")
    return value[0] if type(value) is tuple else None


def start_of(node: Node | None, value: Any, *, checks_vectors: bool) -> int | None:
    """The digest that the new job's start value must have, if any. Of a matrix, only the shape and dtype count."""
    if is_private_rng(value) or (node and node.form == "object"):
        return None
    if node and node.layout and len(node.layout[0]) > (1 if checks_vectors else 0):
        return contents.digest_of_parts(node.layout)
    return start_digest(node)


def start_digest(node: Node | None) -> int:
    return node.digest(DEPTH_OF_A_START, shown=_without_clocks) if node else 0


def _without_clocks(scalar: Any) -> Any:
    return clock_of(scalar) or scalar


def settings_digest(node: Node) -> int:
    """The digest of an object's own scalars, which `load_state_dict` would overwrite."""
    scalars = {name: child.summary for name, child in node.children.items() if child.form == "scalar"}
    return contents.digest_of_parts(sorted(item for item in scalars.items() if not clock_of(item[1])))


class Saver:
    def __init__(
        self,
        comparison: Comparison,
        budget: float,
        tensors: Mapping[str, torch.Tensor] = {},
        is_tracked: Callable[[Change], bool] = lambda _: False,
        logged_names: Callable[[], Container[str]] = tuple,
    ) -> None:
        """`budget` is in bytes. `tensors` are the host's, which every process has under those names.

        The checkpoint holds the tensors' names and `logged_names` anyway, so those are no private text.
        """
        self._comparison = comparison
        self._tensors = tensors
        self._is_tracked = is_tracked
        self._logged_names = cache(logged_names)  # a long history is slow to search, and few values hold text
        self._left = budget
        self._current: Any = None  # the value being packed, which must not become a reference to itself
        self._samples = SampleRule(comparison)
        self._may_be_samples: Callable[[Any], bool] = is_array  # asked about each part of the current value
        self._placed: dict[int, Path] = {}  # the paths of the objects saved so far, by id
        self._placed_storages: dict[Any, Path] = {}

    def save(self, changes: Iterable[Change]) -> list[Saved]:
        """Small values go first, so that a large one cannot take their share of the budget. Views go last."""
        changes = list(changes)
        ordered = sorted(changes, key=lambda change: (_is_view(change.value), _is_large(change)))
        saved = {id(change): self._save(change) for change in ordered}
        return [saved[id(change)] for change in changes]

    def _without_value(self, change: Change) -> Saved:
        place = change.place
        saved = self._identified(place, change.value)
        if place.owner:
            saved["owner"] = path_to(place.owner)
        return saved

    def _identified(self, place: Place, value: Any) -> Saved:
        digest = digest_of(value, self._comparison.baseline.of_host)
        return Saved(path=path_to(place), name=public_name_of(place), digest=digest)

    def _save(self, change: Change) -> Saved:
        saved = self._without_value(change)
        try:
            if not change.node and change.place.is_in_dict:
                key = change.place.key
                saved["key"] = pack(key) if self._is_tracked(change) else next(iter(self._packed({key: None}, None)))
            saved |= self._contents(change)
        except TooLargeError:
            saved["is_too_large"] = True
        except NotPlainError:
            if is_handle(change.value):
                saved["is_handle"] = True
        if "value" not in saved and change.was_unset and (empty := _emptied(change.value)) is not None:
            saved["empty"] = empty
        return saved

    def _contents(self, change: Change) -> Saved:
        value = change.value
        # A time that the program has moved, as by a pause, may no longer look like a reading.
        began_as = change.node.summary if change.node and type(value) is float else None
        if change.place.key == PROCESS_GUARD:
            return Saved(value=("clock", PROCESS_GUARD))
        if clock := clock_of(value) or clock_of(began_as):
            return Saved(value=("clock", clock))
        saved = Saved(is_replaced=change.is_replaced)
        if second_name := self._second_name(value):
            return saved | Saved(value=second_name)
        if value is not ABSENT and self._is_tracked(change):
            return saved | Saved(value=Packer(takes_objects=True).pack(value.value if is_cell(value) else value))
        if order := self._order(change):
            self._remember_path(change)
            return saved | Saved(value=order)
        if (start := start_of(change.node, value, checks_vectors=bool(self._tensors))) is not None:
            saved["start"] = start
        if value is ABSENT:
            return saved | Saved(value=("deleted",))
        saved["value"] = self._packed(value.value if is_cell(value) else value, change)
        if tag_of(saved) != "reference":
            self._remember_path(change)
        return saved

    def _remember_path(self, change: Change) -> None:
        value = change.value
        if form_of(value) != "scalar" and not isinstance(value, tuple | Enum | np.generic):
            self._placed[id(value)] = path_to(change.place)
        if (storage := _storage_of(value)) and not _is_view(value):
            self._placed_storages[storage] = path_to(change.place)

    def _second_name(self, value: Any) -> Any:
        """A reference, if the value is a new object that is already saved under another path, or a view of one."""
        if id(value) in self._comparison.known:
            return None
        if id(value) in self._placed:
            return "reference", "now", self._placed[id(value)]
        if (storage := _storage_of(value)) in self._placed_storages:
            return "reference", "now", self._placed_storages[storage], _layout_of_view(value)
        return None

    def _packed(self, value: Any, change: Change | None) -> Any:
        if type(value) in NUMBERS:  # the commonest change needs no look at the other objects
            return pack(value)
        self._current = value if change and self._comparison.known.get(id(value), change.node) is change.node else None
        self._may_be_samples = self._samples.test_for(change) if change else is_array
        return self._screened(value)

    def _screened(self, value: Any) -> Any:
        packer = Packer(self._left, self._screen, takes_objects=True)
        packed = packer.pack(value)
        self._left = packer.left
        return packed

    def _order(self, change: Change) -> Any:
        """The packed order, if the value is a shuffle of a sequence that the baseline has in any place."""
        value = change.value
        is_sequence = type(value) is not torch.Size and builtin_base(type(value)) not in (None, dict, tuple)
        if not (is_sequence or (is_array(value) and has_rows(value))) or not len(value):
            return None
        if self._reference_to_host(value) or (change.is_replaced and id(value) in self._comparison.known):
            return None
        for node in self._sources(change):
            if _BYTES_OF_A_POSITION * len(value) > self._left:
                raise TooLargeError("it is too large")
            if (order := node.order_in(value)) is not None:
                positions = pack(torch.from_numpy(order.astype(np.int32)))
                self._left -= _BYTES_OF_A_POSITION * len(order)
                return "order", path_to(self._comparison.places[node]), start_digest(node), positions
        return None

    def _sources(self, change: Change) -> list[Node]:
        """The sequences that the value may be a shuffle of.

        Numbers may agree by chance, so a sequence of them can only be a whole shuffle of what its own place held.
        """
        value = change.value
        own = [change.node] if change.node and change.node.keys is not None else []
        if is_array(value):
            has_only_numbers = value.ndim == 1
            candidates = [*own, *(node for node in self._sequences if node.layout)]
            rows = (tuple(value.shape[1:]), str(value.dtype))
            candidates = [node for node in candidates if node.layout and (node.layout[0][1:], node.layout[1]) == rows]
        else:
            has_only_numbers = type(value[0]) in NUMBERS
            candidates = [node for node in (*own, *self._sequences) if not node.layout]
        lengths = {node: len(node.keys) for node in candidates if node.keys is not None}
        if has_only_numbers:
            return [node for node in own if lengths.get(node) == len(value)]
        # Outside the datasets a value is mostly an average of weights, not worth hashing against other arrays.
        is_in_dataset = change.place.is_in_dataset
        return [node for node in lengths if lengths[node] >= len(value) and (node in own or is_in_dataset or not own)]

    @cached_property
    def _sequences(self) -> list[Node]:
        return [node for node in self._comparison.places if node.keys is not None]

    def save_state_dict(self, place: Place, node: Node, holder: Any) -> Saved | None:
        """For an object whose attributes could not all be saved. Any tensor in its `state_dict` counts as state."""
        self._current = None
        self._may_be_samples = lambda _: False
        saved = self._identified(place, holder) | Saved(start=settings_digest(node))
        try:
            return saved | Saved(value=("state_dict", self._screened(holder.state_dict())))
        except TooLargeError:
            return saved | Saved(is_too_large=True)
        except Exception:  # the program may never call `state_dict` itself, so a fault in it must not end the run
            return None

    def _screen(self, value: Any) -> Any:
        """Gives a reference for what the next process has too, and refuses what may be private."""
        if _is_text(value):
            return self._screen_text(value)
        if reference := self._reference_to_host(value):
            return reference
        if value is not self._current and (reference := self._reference_to(value)):
            return reference
        if is_array(value) or isinstance(value, np.generic):
            is_text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUV"
            is_readable = isinstance(value, np.generic) or contents.is_readable(value)
            if is_text or not is_readable:
                raise NotPlainError("it holds collected data")
            if math.prod(value.shape) <= 1:
                return None
        if self._may_be_samples(value):
            raise NotPlainError("it holds collected data")
        return None

    def _screen_text(self, text: Any) -> Any:
        is_letter = text is self._current and type(text) is str and len(text) == 1
        if not text or is_letter or (type(text) is str and (text in self._tensors or text in self._logged_names())):
            return None
        if type(text) is str and is_from_source(text):
            return "identifier", text
        if text in self._texts:
            return "reference", "start", path_to(self._texts[text])
        if text is not self._current and (reference := self._reference_to(text)):
            return reference
        raise NotPlainError("it holds text")

    @cached_property
    def _texts(self) -> dict[Any, Place]:
        return {node.summary: place for node, place in self._comparison.places.items() if node.kind in (str, bytes)}

    def _reference_to(self, value: Any) -> Any:
        comparison = self._comparison
        # An object that was not compared may have changes that are not saved, so nothing may point at it.
        if (node := comparison.known.get(id(value))) and (node in comparison.compared or not node.children):
            return "reference", "start", path_to(comparison.places[node])
        return ("reference", "now", self._placed[id(value)]) if id(value) in self._placed else None

    def _reference_to_host(self, value: Any) -> Any:
        """A reference, if the value is one of the host's tensors or a view of one."""
        if not isinstance(value, torch.Tensor):
            return None
        if (name := self._tensor_names.get(id(value))) is not None:
            return "reference", "tensor", name, None
        if (name := self._storages.get(_storage_of(value))) is not None:
            return "reference", "tensor", name, _layout_of_view(value)
        return None

    @cached_property
    def _tensor_names(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self._tensors.items()}

    @cached_property
    def _storages(self) -> dict[Any, str]:
        return {storage: name for name, tensor in self._tensors.items() if (storage := _storage_of(tensor))}


def _emptied(value: Any) -> Any:
    """A packed, empty container of the value's class, or None if the value is no plain container."""
    if type(value) in (list, dict, set, deque, OrderedDict, defaultdict, Counter):
        empty = copy.copy(value)
        empty.clear()
        with suppress(NotPlainError):
            return pack(empty)
    return None


def is_handle(value: Any) -> bool:
    """Whether it is an open file, a client or the like, which a program opens again by itself."""
    if form_of(value) == "object":
        return is_client(value)
    if form_of(value) != "leaf" or contents.is_opaque_iterator(value) or isinstance(value, PurePath):
        return False  # an iterator may have `close`, and a path `__exit__`
    return hasattr(type(value), "__exit__") or hasattr(type(value), "close")


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | PurePath) and not isinstance(value, Enum)


def _is_large(change: Change) -> bool:
    return is_array(change.value) and math.prod(change.value.shape) > 1


def _storage_of(value: Any) -> Any:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if not (is_plain and value.numel() and contents.is_readable(value)):
        return None
    return value.untyped_storage().data_ptr(), value.dtype


def _is_view(value: Any) -> bool:
    """Whether it is a tensor that covers only a part of its storage, or covers it in another order."""
    if not _storage_of(value):
        return False
    return not (value.is_contiguous() and contents.size_of(value) == value.untyped_storage().nbytes())


def _layout_of_view(view: torch.Tensor) -> tuple[Any, ...]:
    return view.requires_grad, tuple(view.shape), view.stride(), view.storage_offset()


def plain_without_text(value: Any, limit: float, allows_array: Callable[[Any], bool] = lambda _: True) -> Any:
    """Packs a value that is no attribute, such as a sampler's indices. Raises NotPlainError if it holds text."""

    def screen(item: Any) -> None:
        if _is_text(item) and item and not (type(item) is str and is_from_source(item)):
            raise NotPlainError("it holds text")
        if is_array(item) and (not allows_array(item) or str(item.dtype).startswith(("<U", "|S"))):
            raise NotPlainError("it holds collected data")

    return Packer(limit, screen).pack(value)
