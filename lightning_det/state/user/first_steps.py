"""What the first two steps show: which flags mark a set-up, and which values each step replaces whole."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_det.objects.baseline import Change
from lightning_det.objects.contents import is_readable, layout_of
from lightning_det.objects.holders import ABSENT, is_array, is_list_of_numbers
from lightning_det.objects.members import SAMPLE_SIZE, builtin_base, first_items, items_of, length_of
from lightning_det.objects.nodes import Node, digest_of, node_of
from lightning_det.objects.owners import is_users_class
from lightning_det.objects.paths import Path, path_to
from lightning_det.state.user.stored import FirstStepsState
from lightning_det.state.user.watch import Watch


class FirstSteps:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.set_up_flags: set[Path] = set()
        self.replaced: set[Path] = set()  # the values that each step replaces whole
        self.made_before_steps: set[Path] = set()
        self.has_seen_two = False
        self.wants_steps = True  # until this process has taken two
        self._steps = 0  # the steps that this process has taken
        # The paths that changed before the run's first step. None in a resume, which does not take that step.
        self._before_first: set[Path] | None = None
        self._after_first: dict[Path, Node] = {}
        self._flags_as_set_up: dict[Path, Any] = {}
        self._averages: set[Path] = set()

    @property
    def caches(self) -> set[Path]:
        """The replaced values that a resume's first step is likely to bring back, so that a save need not warn."""
        return self.replaced - self._averages

    def _changes(self) -> dict[Path, Change]:
        return {path_to(change.place): change for change in self._watch.compare().changes}

    def before_run(self) -> None:
        changes = self._changes()
        self._before_first = set(changes)
        self.made_before_steps = {path for path, change in changes.items() if change.was_unset}

    def set_up_among(self, changes: dict[Path, Change]) -> set[Path]:
        """The set-up flags, given the present changes. A flag that has flipped a second time is state instead."""
        if self._steps or self._before_first is None:
            as_set_up = self._flags_as_set_up.items()
            flipped = {path for path, value in as_set_up if path in changes and changes[path].value is not value}
            return self.set_up_flags - flipped
        # The run's first step is under way, or has just ended.
        return {path for path, change in changes.items() if _may_mark_set_up(change)} - self._before_first

    def after_step(self) -> None:
        if self._steps == 0:
            changes = self._changes()
            self.set_up_flags = self.set_up_among(changes)
            self._flags_as_set_up |= {path: changes[path].value for path in self.set_up_flags & changes.keys()}
            self._after_first = {path: node_of(change.value, self._watch.of_host) for path, change in changes.items()}
        else:
            self._after_second_step()
            self.wants_steps = False
        self._steps += 1

    def _after_second_step(self) -> None:
        comparison = self._watch.compare()
        changes = {path_to(change.place): change for change in comparison.changes}
        after_first = self._after_first
        kept = changes.keys() & after_first.keys()
        if self._before_first is not None:  # a flag that steps switch back and forth is state
            self.set_up_flags &= {path for path in kept if changes[path].value is after_first[path].summary}
        replaced = {path for path in kept if _is_replaced(after_first[path], changes[path].value)}
        self.replaced |= replaced
        shapes = {weight.shape for weight in self._watch.host_tensors().values() if not is_lazy(weight)}
        for path in replaced:
            change = changes[path]
            if _mirrors_weights(change.value, shapes) or _mirrors_weights(comparison.holder_of(change), shapes):
                self._averages.add(path)
        self._after_first = {}
        self.has_seen_two = True

    def state_dict(self) -> FirstStepsState:
        return {
            "replaced_each_step": list(self.replaced),
            "made_before_steps": list(self.made_before_steps),
            "has_seen_two": self.has_seen_two,
        }

    def load_state_dict(self, state: FirstStepsState, set_up_flags: dict[Path, Any]) -> None:
        """`set_up_flags` has each flag's saved value."""
        self._flags_as_set_up = set_up_flags
        self.set_up_flags = set(set_up_flags)
        self.replaced = set(state["replaced_each_step"])
        self.made_before_steps = set(state["made_before_steps"])
        self.has_seen_two = state["has_seen_two"]


def _may_mark_set_up(change: Change) -> bool:
    """Any flag may, but for one deep in a library's plain object, whose other values may be valid only with it."""
    holder = change.place.attribute_of
    is_in_library = holder and not (is_users_class(holder.kind) or issubclass(holder.kind, nn.Module))
    return type(change.value) is bool and not (is_in_library and change.place.parent and change.place.parent.parent)


def _mirrors_weights(container: Any, shapes_of_weights: set[torch.Size]) -> bool:
    """Whether a container's tensors are shaped like the weights, as in an average, which builds on its last value.

    An activation may have a weight's shape by chance, so it takes two different shapes.
    """
    items = first_items(container, SAMPLE_SIZE) if builtin_base(type(container)) else []
    shapes = {item.shape for item in items if is_array(item) and is_readable(item)}
    return len(shapes) > 1 and shapes <= shapes_of_weights


def _is_replaced(earlier: Node, value: Any) -> bool:
    """Whether a step replaced the value whole, like a cached activation. A collection that has grown never counts."""
    if value is ABSENT or type(value) is not earlier.kind:
        return False
    if earlier.form == "array" and earlier.layout:
        return not earlier.stands_for(value) and layout_of(value)[0][:1] <= earlier.layout[0][:1]
    if earlier.form not in ("sequence", "dict"):
        return not earlier.stands_for(value)
    if earlier.is_sampled and earlier.stands_for(value):  # too long to look through
        return False
    if is_list_of_numbers(value) and earlier.stands_for(value):
        return length_of(value) <= earlier.summary and digest_of(value) != earlier.digest()
    items = items_of(value).values()
    by_address = {id(item): item for item in items}
    held = [child for child in earlier.children.values() if child.form != "scalar" or child.kind is str]
    is_any_kept = any(child.stands_for(by_address.get(child.identity)) for child in held)
    return len(items) <= earlier.summary and not (is_any_kept and earlier.stands_for(value))
