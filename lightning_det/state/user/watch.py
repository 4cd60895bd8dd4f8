"""The user's objects, and what training has changed in them since the run's start."""

import numbers
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch

from lightning_det.data.run_context import RunContext
from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.baseline import Baseline, Change, Roots, left_out
from lightning_det.objects.comparison import Comparison
from lightning_det.objects.in_place import is_shared
from lightning_det.objects.members import first_items
from lightning_det.objects.nodes import Describer, Node, digest_of, form_of
from lightning_det.objects.owners import is_from, is_users_class
from lightning_det.objects.paths import Named, Path, path_to
from lightning_det.objects.restoring import Locator, Restorer
from lightning_det.objects.search import is_private_rng
from lightning_det.state.user.signal_handlers import SIGNALS, ids_within_reach


class DataParts(NamedTuple):
    """The ids of the samplers and streams, which their loaders restore."""

    samplers: set[int]
    streams: set[int]


@dataclass
class Objects:
    """How a host describes the user's objects."""

    roots: Callable[[], Roots]  # the model's name is ""
    data_parts: Callable[[], DataParts] = lambda: DataParts(set(), set())
    is_hosts: Callable[[Change], bool] = lambda _: False  # a change that the host itself has made
    # Whether the host saves the root's `state_dict`. Such a root's values come back one by one, not as a whole.
    is_saved_by_host: Callable[[str], bool] = lambda _: True
    saved_whole: Callable[[], list[Any]] = list  # the objects of which the host saves every attribute
    logged_names: Callable[[], Container[str]] = tuple  # of the metrics that the host's checkpoint holds


@dataclass
class Watch:
    """Keeps the baseline of the user's objects, and compares them with it."""

    objects: Objects
    tensors: Tensors
    device: torch.device
    tracked_paths: Sequence[str]
    ignored_paths: Sequence[str]
    baseline: Baseline = field(init=False)
    of_host: set[int] = field(default_factory=set, init=False)  # the ids of what the host saves
    # The digests of values that changed before the start, in code that a resume does not repeat in the same way.
    _early_changes: dict[Path, int] = field(default_factory=dict, init=False)
    _has_started: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.baseline = Baseline({}, self.of_host)

    def host_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers, by name."""
        named = (self.tensors.parameters(), self.tensors.buffers())
        return {name: tensor for names, tensors in named for name, tensor in zip(names, tensors, strict=True)}

    def _roots(self) -> Roots:
        """The roots. Also refreshes `of_host`, since training may replace a layer or an optimizer."""
        state = self.tensors.state()
        self.of_host.clear()
        self.of_host.update(map(id, (*self.tensors.modules().values(), *self.tensors.optimizers())))
        self.of_host.update(map(id, (*state["param"][1], *state["optimizer"][1])))
        return self.objects.roots()

    def compare(self, *, enters_new_objects: bool = True) -> Comparison:
        roots = self._roots()
        named = Named(roots, (*self.tracked_paths, *self.ignored_paths))
        skipped = named.objects.union(map(id, (*self.tensors.buffers()[1], *self.objects.saved_whole())))
        comparison = Comparison(self.baseline, roots, skipped, named.keys, enters_new_objects=enters_new_objects)
        comparison.changes = [change for change in comparison.changes if self._is_users(change)]
        if any(map(_may_note_a_signal, comparison.changes)):
            reached = ids_within_reach()
            comparison.changes = [
                change
                for change in comparison.changes
                if not (_may_note_a_signal(change) and id(comparison.holder_of(change)) in reached)
            ]
        return comparison

    def _is_users(self, change: Change) -> bool:
        """Whether the change is one of the user's state, and not a library's or the host's bookkeeping."""
        # A generator that a dataset makes on first use gets its draws from the keys.
        is_keyed = is_private_rng(change.value) and change.is_replaced and change.place.is_in_dataset
        is_progress_bar = is_from(("tqdm",), "tqdm", change.value)
        if is_progress_bar or _notes_a_warning(change):
            return False
        return not (is_keyed or _is_own_method(change) or self.objects.is_hosts(change))

    def is_of_data(self, comparison: Comparison, change: Change, parts: DataParts) -> bool:
        """Whether the change lies in a stream, or in a sampler and not in the dataset that the sampler points at."""
        if is_shared(change.value):  # a hook writes shared memory to reach the workers, and no loader saves it
            return False
        is_in_sampler = False
        for holder in change.place.holders:
            identity = id(comparison.compared.get(holder))
            if identity in parts.streams:
                return True
            is_in_sampler = identity in parts.samplers or (is_in_sampler and not holder.is_dataset)
        return is_in_sampler or (id(change.value) in parts.streams and form_of(change.value) == "leaf")

    def known(self) -> dict[int, Node]:
        """The baseline's nodes by id, so that samplers and streams count their changes from the same start."""
        return self.baseline.known(self._roots())

    def tracked(self) -> Named:
        return Named(self.objects.roots() if self.tracked_paths else {}, self.tracked_paths)

    def ignored(self) -> Named:
        return Named(self.objects.roots() if self.ignored_paths else {}, self.ignored_paths)

    def for_data(self) -> RunContext:
        return RunContext(self.device, self.known, self.of_host, self.tracked, self.ignored)

    def locator(self) -> Locator:
        return Locator(self.baseline, self._roots())

    def restorer(self) -> Restorer:
        return Restorer(self.baseline, self._roots(), self.device, self.host_tensors())

    def start(self) -> None:
        """Called once the hooks that start a run have run, and before anything is restored."""
        self._take_for_set_up()
        self._has_started = True

    def add_new_roots(self) -> None:
        roots = self._roots()
        if new := {name: value for name, value in roots.items() if name not in self.baseline.roots}:
            self.baseline.add_roots(new, self.baseline.known(roots))

    def _take_for_set_up(self) -> None:
        """Before the start, moves the baseline up to the present, except for the early changes."""
        if self._has_started:
            return
        comparison = self.compare(enters_new_objects=False)
        early = self._early_changes
        set_up = [each for each in comparison.changes if early.get(path_to(each.place)) != self._digest(each)]
        self.baseline.adopt(self._roots(), set_up)
        self.add_new_roots()

    def _digest(self, change: Change) -> int:
        return digest_of(change.value, self.of_host)

    def _digests(self) -> dict[Path, int]:
        changes = self.compare(enters_new_objects=False).changes
        return {path_to(change.place): self._digest(change) for change in changes}

    @contextmanager
    def skipped_on_resume(self) -> Iterator[None]:
        """Wraps code before the start that a resume skips, such as a sanity check. Its changes count as training's."""
        self._take_for_set_up()
        yield
        self._early_changes = self._digests()

    @contextmanager
    def building_data(self, loaders: Callable[[], Any]) -> Iterator[None]:
        """Wraps code that builds the loaders, which a resume runs again. The new objects join the baseline."""
        self._take_for_set_up()
        before = {path_to(change.place): change.value for change in self._replacements()}
        yield
        new = [each for each in self._replacements() if before.get(path_to(each.place)) is not each.value]
        if self._has_started:
            within = self._ids_within(loaders())
            self.baseline.adopt(self._roots(), [change for change in new if id(change.value) in within])
        else:  # the first call is part of the set-up, but later calls may build on the numbers that it changed
            self.baseline.adopt(self._roots(), [change for change in new if not _holds_numbers(change.value)])
            self._early_changes = self._digests()
        self.add_new_roots()

    def adopt_new_loader(self, loader: Any) -> None:
        """Adds the places that point into a new loader to the baseline, since a resume builds that loader too."""
        within = self._ids_within(loader)
        comparison = self.compare(enters_new_objects=False)
        new = (
            each for each in comparison.changes if id(each.value) in within and id(each.value) not in comparison.known
        )
        self.baseline.adopt(self._roots(), [each for each in new if id(comparison.holder_of(each)) not in within])

    def _replacements(self) -> list[Change]:
        return [change for change in self.compare(enters_new_objects=False).changes if change.is_replaced]

    def _ids_within(self, loader: Any) -> Container[int]:
        model = self.objects.roots()[""]
        nodes = left_out([model])
        Describer(nodes, self.of_host, with_keys=False).describe(loader)
        return nodes.keys() - {id(model)}


def _may_note_a_signal(change: Change) -> bool:
    """Whether the value is a raised flag or a signal's number. A resume that got one back might stop at once."""
    is_signal = bool(change.node) and change.was_unset and isinstance(change.value, int) and change.value in SIGNALS
    return change.value is True or is_signal


def _notes_a_warning(change: Change) -> bool:
    """Whether the change is in a library's table of the warnings that it has given, such as a tokenizer's."""
    table = change.place.parent
    if not (type(change.value) is bool and table and table.attribute_of):
        return False
    return "warn" in table.key and not is_users_class(table.attribute_of.kind)


def _is_own_method(change: Change) -> bool:
    """Code that patches a method and undoes that, as Lightning does under DDP, leaves it behind as an attribute."""
    holder = change.place.attribute_of
    if not (holder and isinstance(change.value, MethodType)):
        return False
    return change.node is None and change.value.__func__ is getattr(holder.kind, change.place.key, None)


def _holds_numbers(value: Any) -> bool:
    """Whether it is a number, or a container that is empty or starts with one. A flag is no number."""
    if form_of(value) in ("sequence", "dict"):
        return all(map(_holds_numbers, first_items(value, 1)))
    return isinstance(value, numbers.Number) and type(value) is not bool
