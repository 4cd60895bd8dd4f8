"""Saves and restores the values that have changed in a sampler or a stream, by the rule for the user's state."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from lightning_det.data.run_context import RunContext
from lightning_det.objects.baseline import Baseline, Change, Place, Roots, left_out
from lightning_det.objects.comparison import Comparison
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.holders import ABSENT
from lightning_det.objects.in_place import is_shared
from lightning_det.objects.members import attributes_of, builtin_base, first_items, first_kinds
from lightning_det.objects.nodes import digest_of, form_of
from lightning_det.objects.paths import Named, Path, overlaps_any, path_to
from lightning_det.objects.plain import packed_states, set_packed_states
from lightning_det.objects.restoring import Locator, Restorer, not_among, take_back
from lightning_det.objects.rngs import Rngs
from lightning_det.objects.saving import BUDGET_BYTES, Saved, Saver, is_handle
from lightning_det.objects.search import RngSearch, is_private_rng, walk
from lightning_det.objects.undo import Undo

_MOST_ITERATORS = 256


class Values(TypedDict):
    """How some objects differ from their baseline, as a checkpoint holds it."""

    changes: list[Saved]
    is_complete: bool  # every change is listed, so a restore may undo any other
    is_whole: bool  # a pass that begins from these values lacks nothing


class ValuesAndRngs(Values):
    generators: dict[str, Any]


State = TypeVar("State", bound=ValuesAndRngs)


class ObjectState:
    """The state of all objects that can be reached from `roots` without passing through one of `skipped`."""

    def __init__(self, roots: Roots, skipped: Collection[Any] = (), context: RunContext | None = None) -> None:
        self._roots = roots
        self._skipped = skipped
        self._context = context or RunContext()
        self._search = RngSearch()

    @cached_property
    def baseline(self) -> Baseline:
        """Taken on first use, when the hooks that start the run have run."""
        return Baseline(self._roots, self._context.of_host, {**self._context.known(), **left_out(self._skipped)})

    def new_baseline(self) -> Baseline:
        """The objects as they are now, to compare with later."""
        return Baseline(self._roots, self._context.of_host, left_out(self._skipped), with_keys=False)

    def undo_point(self) -> Undo:
        return Undo(self._roots, self._skipped)

    def locator(self) -> Locator:
        return Locator(self.baseline, self._roots)

    def rngs(self) -> Rngs:
        return self._search.rngs(self._roots)

    def iterators(self) -> dict[Any, Any]:
        """The iterators among the objects whose position no attribute shows, such as Python generators."""
        held: dict[Any, Any] = {}
        for name, holder, _ in walk(self._roots, self._skipped):
            base = builtin_base(type(holder))
            if base and not any(issubclass(kind, Iterator) for kind in first_kinds(holder, _MOST_ITERATORS)):
                continue
            items: dict[Any, Any]
            items = dict(enumerate(first_items(holder, _MOST_ITERATORS))) if base else attributes_of(holder).copy()
            if not is_opaque_iterator(holder):  # a loader keeps its persistent workers there
                items.pop("_iterator", None)
            held |= {(name, key): item for key, item in items.items() if is_opaque_iterator(item)}
        return held

    def compare(self, baseline: Baseline | None = None) -> Comparison:
        comparison = Comparison(baseline or self.baseline, self._roots, set(map(id, self._skipped)))
        comparison.changes = [change for change in comparison.changes if _is_state(change)]
        return comparison

    def _compare_with_tracked(self, tracked: Named) -> Comparison:
        """A tracked container always counts as changed, and as one value.

        A resume refills such a container, so its first contents would not be there to go back to.
        """
        comparison = self.compare()
        if not tracked.found:
            return comparison
        whole: dict[Path, Change] = {}
        for node, place in comparison.places.items():
            is_refilled = node.form in ("sequence", "dict", "array") and not issubclass(node.kind, tuple)
            if is_refilled and node in comparison.compared:
                change = Change(place, node, comparison.compared[node])
                if tracked.covers(comparison, change) and _is_state(change) and not _lies_in(whole, change):
                    whole[path_to(place)] = change
        comparison.changes = [*whole.values(), *(each for each in comparison.changes if not _lies_in(whole, each))]
        return comparison

    def digests(self, baseline: Baseline | None = None) -> dict[Path, int]:
        """The digest of each value that has changed."""
        comparison = self.compare(baseline) if baseline else self._compare_with_tracked(self._context.tracked())
        return {
            path_to(each.place): 0 if each.value is ABSENT else digest_of(each.value) for each in comparison.changes
        }

    def tracked_paths(self) -> list[Path]:
        return self._paths_to(self._context.tracked())

    def ignored_paths(self) -> list[Path]:
        """The attributes that `ignore` names. Like text, they are not stored, and a resume reads the data again."""
        return [*self._context.ignored_paths, *self._paths_to(self._context.ignored())]

    def _paths_to(self, named: Named) -> list[Path]:
        paths = []
        if named.keys:
            comparison = self.compare()
            for node, place in comparison.places.items():
                keys = named.keys.get(id(comparison.compared.get(node)), ())
                paths += [path_to(Place(key, node, place)) for key in keys]
        return paths

    def values(self) -> Values:
        tracked = self._context.tracked()
        comparison = self._compare_with_tracked(tracked)

        def is_tracked(change: Change) -> bool:
            return tracked.covers(comparison, change) or _lies_in(self._context.tracked_paths, change)

        saved = Saver(comparison, BUDGET_BYTES, {}, is_tracked).save(comparison.changes)
        if ignored := self.ignored_paths():
            is_ignored = overlaps_any(ignored)
            for each in saved:
                if is_ignored(each["path"]):
                    each.pop("value", None)
        unstored = [change for change, each in zip(comparison.changes, saved, strict=True) if "value" not in each]
        return Values(
            changes=saved,
            is_complete=True,
            is_whole=all(map(_is_built_again, unstored)) and not held_back(saved),
        )

    def restore(self, values: Values, *, partial: bool = False) -> None:
        """With `partial`, an object that holds something which was not stored gets its other values all the same."""
        self._undo_other_changes(values)
        self._assign(values["changes"], partial=partial)

    def _undo_other_changes(self, values: Values, is_kept: Callable[[Path], bool] = lambda _: False) -> None:
        if values["is_complete"]:
            comparison = self.compare()
            changes = (each for each in comparison.changes if not is_kept(path_to(each.place)))
            take_back(comparison, not_among(values["changes"], changes))

    def _assign(self, saved: list[Saved], *, partial: bool) -> None:
        if saved:
            Restorer(self.baseline, self._roots, self._context.device).restore(saved, whole=not partial)

    def state_dict(self) -> ValuesAndRngs:
        return {**self.values(), "generators": packed_states(self.rngs())}

    def load_state_dict(self, state: ValuesAndRngs) -> None:
        self.restore(state)
        set_packed_states(self.rngs(), state["generators"])

    @contextmanager
    def temporarily(self, values: Values) -> Iterator[None]:
        undo_point = self.undo_point()
        self.restore(values)
        try:
            yield
        finally:
            undo_point.undo()

    def redo_outside_changes(self, before_resume: Undo, at_pass_start: dict[Path, int], at_save: Values | None) -> None:
        """Brings back what hooks or the model changed during a pass, once a resume has fast-forwarded through it.

        The fast-forward began from the values at the pass's start. Any that it has not changed itself were changed
        from outside, if at all, and must now be as they were at the save.
        """
        is_changed_by_pass = overlaps_any(differing(at_pass_start, self.digests()))

        def is_from_outside(_: Comparison, change: Change) -> bool:
            # A file that the pass has opened again has an unchanged digest, but must stay open.
            return _is_state(change) and not (is_handle(change.value) or is_changed_by_pass(path_to(change.place)))

        before_resume.undo(is_from_outside)
        if at_save:
            self._undo_other_changes(at_save, is_changed_by_pass)
            self._assign([each for each in at_save["changes"] if not is_changed_by_pass(each["path"])], partial=True)


def held_back(values: list[Saved]) -> list[Saved]:
    """The stored values that a restore leaves out, as their object also holds a value that could not be stored.

    Flags are not listed. One next to an open file mostly says that the file is open, and the program sets both again.
    """
    incomplete = {saved.get("owner") for saved in values if "value" not in saved}
    stored = (saved for saved in values if "value" in saved and type(saved["value"]) is not bool)
    return [saved for saved in stored if saved.get("owner") in incomplete]


def with_held_back(state: State) -> State:
    """A copy in which the `held_back` values have no owner, so that a restore gives them back too."""
    released = state.copy()
    released["changes"] = [saved.copy() for saved in state["changes"]]
    for saved in held_back(released["changes"]):
        saved.pop("owner", None)
    return released


def digests_in(values: Values) -> dict[Path, int]:
    return {saved["path"]: saved.get("digest", 0) for saved in values["changes"]}


def differing(before: Mapping[Path, int], after: Mapping[Path, int]) -> set[Path]:
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}


def _lies_in(paths: Collection[Path], change: Change) -> bool:
    path = path_to(change.place) if paths else ()
    return any(path[: length + 1] in paths for length in range(len(path)))


def _is_state(change: Change) -> bool:
    """Generators are saved by name instead. Shared memory is left alone: the main process steers workers by it."""
    is_saved_by_name = is_private_rng(change.value) and not change.is_replaced
    return not (is_saved_by_name or is_shared(change.value))


def _is_built_again(change: Change) -> bool:
    """A stream opens its files and builds its helpers again. It does not regain a position or what it had collected."""
    return change.is_replaced and form_of(change.value) in ("leaf", "object") and not is_opaque_iterator(change.value)
