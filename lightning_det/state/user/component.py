"""The component that saves and restores what training has changed in the user's objects."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from lightning_det.data.streams.own_state import has_state
from lightning_det.objects.baseline import Change, Place
from lightning_det.objects.comparison import Comparison
from lightning_det.objects.contents import hides_its_position, is_opaque_iterator, size_of
from lightning_det.objects.holders import ABSENT
from lightning_det.objects.owners import is_users_class
from lightning_det.objects.paths import Named, Path, path_to
from lightning_det.objects.restoring import Locator, not_among, take_back
from lightning_det.objects.rngs import RNG_TYPES, mix_in
from lightning_det.objects.saving import BUDGET_BYTES, Saved, Saver
from lightning_det.state.user.first_steps import FirstSteps
from lightning_det.state.user.lost_values import UNKNOWN, LostValues, beside
from lightning_det.state.user.stored import State, lists_in, with_each
from lightning_det.state.user.watch import Watch

# A snapshot may never be saved, so it copies only small values. A save adds the others if they are still the same.
_SNAPSHOT_BYTES = 2**20

# With a root's name, the owner of the values in `_may_be_set_up`. They come back together or not at all.
_SET_UP = "set-up"


class UserState:
    def __init__(self, watch: Watch, is_in_pass: Callable[[], bool] = lambda: True) -> None:
        """During a pass, the loader saves its samplers and streams. Between passes this component does."""
        self.watch = watch
        self.first_steps = FirstSteps(watch)
        self.lost_values = LostValues(watch)
        self.is_new_branch = False
        self.new_seed = 0
        self._is_in_pass = is_in_pass
        self._marks: dict[str, list[Saved]] = {}

    def _saved(self, comparison: Comparison, budget: float, *, with_data: bool) -> list[Saved]:
        """Without `with_data`, a sampler's or a stream's value is listed only if it cannot be saved, to be judged."""
        if not comparison.changes:
            return []
        watch = self.watch
        parts = watch.objects.data_parts()
        saver = Saver(comparison, budget, watch.host_tensors(), logged_names=watch.objects.logged_names)
        of_data = {id(each) for each in comparison.changes if watch.is_of_data(comparison, each, parts)}
        # A library's stream opens and buffers as it likes, and is judged by the batches that it gives.
        changes = [each for each in comparison.changes if with_data or id(each) not in of_data or _is_in_users(each)]
        values = []
        failed = []
        dicts_lacking_keys = set()
        for change, saved in zip(changes, saver.save(changes), strict=True):
            if "value" not in saved and _is_in_random_transform(change):
                continue
            self._add_how_to_restore(change, saved)
            if id(change) in of_data:
                saved["is_of_data"] = True
                if not _is_in_users(change):
                    saved["is_handle"] = True
            elif "value" not in saved and not saved.get("is_too_large"):
                failed.append(change)
                if change.place.is_in_dict and not change.node and "key" not in saved:
                    dicts_lacking_keys.add(saved["path"][:-1])
            if with_data or id(change) not in of_data or "value" not in saved:
                values.append(saved)
        _keep_whole(values, dicts_lacking_keys)
        return values + list(self._state_dicts(comparison, saver, failed))

    def _add_how_to_restore(self, change: Change, saved: Saved) -> None:
        if saved["path"] not in self.first_steps.made_before_steps:
            saved.pop("empty", None)  # code that makes a value on first use does so only if the place is still unset
        if hides_its_position(change.value):
            saved["digest"] = UNKNOWN
        if not self._comes_back_whole(change):
            saved.pop("owner", None)
            if _may_be_set_up(change, saved):
                saved["owner"] = (saved["path"][0], _SET_UP)

    def _comes_back_whole(self, change: Change) -> bool:
        owner = change.place.owner
        return bool(owner and (owner.parent or not self.watch.objects.is_saved_by_host(owner.key)))

    def _state_dicts(self, comparison: Comparison, saver: Saver, failed: list[Change]) -> Iterator[Saved]:
        """Saves the `state_dict` of the nearest object around each value that failed, unless the host saves it."""
        places: dict[Any, Place] = {}
        for change in failed:
            for place in reversed(change.place.way()[1:]):
                holder = comparison.compared[place.holder] if place.holder else None
                if place.parent and self._may_save_itself(place, holder):
                    places[place.holder] = place.parent
                    break
        saved = (saver.save_state_dict(place, node, comparison.compared[node]) for node, place in places.items())
        return filter(None, saved)

    def _may_save_itself(self, place: Place, holder: Any) -> bool:
        is_root = place.parent and not place.parent.parent
        if place.is_in_dataset or (is_root and self.watch.objects.is_saved_by_host(place.way()[0].key)):
            return False
        return has_state(type(holder)) and not isinstance(holder, nn.Module)

    def mark(self, label: str, *, with_data: bool = False) -> None:
        """Notes the values as they are now, for a resume that runs the code after this moment again."""
        self._marks[label] = self._saved(self.watch.compare(), _SNAPSHOT_BYTES, with_data=with_data)

    def forget_marks(self) -> None:
        self._marks = {}

    def state_dict(self) -> State:
        comparison = self.watch.compare()
        changes = {path_to(change.place): change for change in comparison.changes}
        now = self._saved(comparison, _SNAPSHOT_BYTES, with_data=not self._is_in_pass())
        # A number is replaced by each step too, but one that was lost stays wrong.
        transient = {each["name"] for each in now if each["path"] in self.first_steps.replaced and "value" not in each}
        return {
            "now": now,
            "has_data": not self._is_in_pass(),
            "is_complete": True,
            "marks": dict(self._marks),
            "set_up_flags": list(self.first_steps.set_up_among(changes)),
            "first_steps": self.first_steps.state_dict(),
            "lost_earlier": self.lost_values.for_checkpoint(transient, self.first_steps.replaced),
        }

    def complete(self, states: list[State]) -> list[State]:
        """Adds to a checkpoint's snapshots the values that were too large for them, if those are unchanged since."""
        present: dict[tuple[Path, int], Saved] = {}
        lists = (values for state in states for values in lists_in(state).values())
        if any(saved.get("is_too_large") for values in lists for saved in values):
            budget = BUDGET_BYTES + 2 * sum(map(size_of, self.watch.host_tensors().values()))
            whole = self._saved(self.watch.compare(), budget, with_data=True)
            present = {(saved["path"], saved["digest"]): saved for saved in whole}

        def in_full(_: str | None, saved: Saved) -> Saved:
            return present.get((saved["path"], saved["digest"]), saved) if saved.get("is_too_large") else saved

        completed = [with_each(state, in_full) for state in states]
        for state in completed:
            self.lost_values.announce(saved["path"] for saved in _left_out(state))
            self.lost_values.announce(
                saved["path"] for flag in state["set_up_flags"] for saved in beside(flag, state["now"])
            )
        return completed

    def go_back(self, state: State, label: str, *, with_data: bool = False) -> None:
        """Restores the values that the checkpoint's writer noted under that label with `mark`."""
        if label in state["marks"]:
            self._restore(state, state["marks"][label], with_data=with_data)

    def restore_again(self, state: State) -> None:
        """Called after hooks have run a second time for one batch, so that the batch does not count twice."""
        self._restore(state, state["now"], with_data=False, is_final=True)

    def load_state_dict(self, state: State) -> None:
        values = {saved["path"]: saved.get("value") for saved in state["now"]}
        flags = {path: values.get(path) for path in state["set_up_flags"]}
        self.first_steps.load_state_dict(state["first_steps"], flags)
        self._marks = dict(state["marks"])
        left = self._restore(state, state["now"], with_data=state["has_data"], is_final=True)
        watch = self.watch
        named = Named(watch.objects.roots(), (*watch.tracked_paths, *watch.ignored_paths))
        inherited = [] if self.is_new_branch else [name for name in state["lost_earlier"] if name not in named.found]
        locator = watch.locator()
        judged = [saved for saved in left if not saved.get("is_of_data") or _can_be_judged(locator, saved)]
        beside_flags = {flag: beside(flag, state["now"]) for flag in self.first_steps.set_up_flags}
        self.lost_values.expect(judged, beside_flags, inherited)
        self.lost_values.may_be_set_up = self.first_steps.has_seen_two

    def _restore(self, state: State, values: list[Saved], *, with_data: bool, is_final: bool = False) -> list[Saved]:
        """Returns the values that must come back by themselves."""
        watch = self.watch
        values = self._wanted(values)
        if state["is_complete"]:
            self._take_back_all_but(values, with_data=with_data)
        flags = set(state["set_up_flags"])
        replaced = set(state["first_steps"]["replaced_each_step"])
        by_itself = flags.union(each["path"] for each in values if each["path"] in replaced and "value" not in each)
        unrestored = [saved for saved in values if saved["path"] in by_itself]
        others = [saved for saved in values if saved["path"] not in by_itself]
        restorer = watch.restorer()
        left = restorer.restore(others)
        for rng in restorer.restored("generator", others) if is_final and self.new_seed else ():
            mix_in(rng, self.new_seed)
        return unrestored + [saved for saved in left if not (self.is_new_branch and saved["path"] in restorer.given)]

    def _wanted(self, values: list[Saved]) -> list[Saved]:
        """Drops the values that this job ignores or has no root for. They are neither restored nor missed."""
        roots = self.watch.objects.roots()
        ignored = self.watch.ignored()
        locator = self.watch.locator()
        kept = [saved for saved in values if saved["path"][0] in roots]
        return [saved for saved in kept if not (ignored.keys and locator.is_among(saved["path"], ignored))]

    def _take_back_all_but(self, values: list[Saved], *, with_data: bool) -> None:
        """Undoes changes that the checkpoint lacks. A resume's start may repeat a change that the run later undid."""
        comparison = self.watch.compare()
        parts = self.watch.objects.data_parts()
        changes = (
            each for each in comparison.changes if with_data or not self.watch.is_of_data(comparison, each, parts)
        )
        take_back(comparison, not_among(values, changes))


def _keep_whole(values: list[Saved], dicts: set[Path]) -> None:
    """Each of these dicts comes back whole or not at all. Of a history, half the columns are worse than none."""
    for saved in values if dicts else ():
        path = saved["path"]
        around = [path[:length] for length in range(1, len(path)) if path[:length] in dicts]
        if around and "owner" not in saved:
            saved["owner"] = around[0]


def _may_be_set_up(change: Change, saved: Saved) -> bool:
    """Whether a root's attribute may be part of a set-up on first use.

    That is a new value that cannot be saved, such as an open file, or a flag or former None that may guard one. If the
    guard came back without the file, the program would never open the file again.
    """
    holder = change.place.attribute_of
    if not holder or "empty" in saved or saved.get("is_too_large"):
        return False
    if "value" not in saved:
        return change.was_unset
    at_start = change.node.summary if change.node else getattr(holder.kind, change.place.key, ABSENT)
    return at_start is None or type(at_start) is bool


def _can_be_judged(locator: Locator, saved: Saved) -> bool:
    """A sampler's or a stream's value is judged only if its path exists here. Otherwise the batches must tell."""
    return not saved.get("is_handle") and locator.digest(saved["path"]) is not None


def _is_in_users(change: Change) -> bool:
    """Whether the value is no iterator, and the nearest object around it is of one of the user's classes."""
    holders = [holder for holder in change.place.holders if holder.form == "object"]
    kinds = [holder.kind for holder in holders if holder.kind not in (Namespace, SimpleNamespace)]
    return bool(kinds) and is_users_class(kinds[-1]) and not is_opaque_iterator(change.value)


def _is_in_random_transform(change: Change) -> bool:
    """A library's random transform keeps its last draws, such as its noise. The batches show if those mattered."""
    owner = change.place.owner
    node = owner.holder.children.get(owner.key) if owner and owner.holder else None
    if not (node and change.place.is_in_dataset) or node.is_dataset or is_users_class(node.kind):
        return False
    return any(issubclass(child.kind, RNG_TYPES) for child in node.children.values())


def _left_out(state: State) -> list[Saved]:
    """The values that a resume may not restore: set-up flags, digests, and all else in an object with a digest."""
    flags = set(state["set_up_flags"])
    lacking = {saved.get("owner") for saved in state["now"] if "value" not in saved} - {None}
    return [
        each for each in state["now"] if "value" not in each or each["path"] in flags or each.get("owner") in lacking
    ]
