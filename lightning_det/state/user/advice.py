"""Tells the user, while there is time to act, which values a checkpoint lacks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from lightning_det.objects.nodes import Describer, Node
from lightning_det.objects.paths import MADE_LATER, Path
from lightning_det.objects.plain import NotPlainError, Packer, TooLargeError
from lightning_det.objects.restoring import Locator
from lightning_det.objects.saving import tag_of
from lightning_det.state.user.component import State, UserState

_MOST_NAMES = 12
# Enough to find out whether `track` can store a value.
_TRIED_BYTES = 2**16


def joined(given: Sequence[str], more: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*given, *more]))


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def shortened(names: Sequence[str]) -> list[str]:
    """Many items of one container are named by the container."""
    names = list(dict.fromkeys(names))
    if len(names) <= _MOST_NAMES:
        return names
    cut = [
        next((parts[:at] for at, part in enumerate(parts) if at and part.isdecimal()), parts)
        for parts in (name.split(".") for name in names)
    ]
    return list(dict.fromkeys(map(".".join, cut)))


class UnsavedWarning:
    def __init__(self, user_state: UserState, passing: Callable[[str, Sequence[str]], str]) -> None:
        """`passing` gives the line that passes an option to the host."""
        self._passing = passing
        self._user_state = user_state
        self._has_warned = False

    def after_save(self, state: State, stored_by_user: Any) -> str | None:
        """Given once, when two steps have shown what each replaces. `stored_by_user` is the user's part of the file."""
        if self._has_warned or not state["first_steps"]["has_seen_two"]:
            return None
        if not (lacking := self._lacking(state, stored_by_user)):
            return None
        self._has_warned = True
        watch = self._user_state.watch
        names = shortened(list(lacking))
        text = f"training has changed {listed(names)}, which no checkpoint holds, so a resume will be partial."
        if storable := shortened(list(filter(None, lacking.values()))):
            track = self._passing("track", joined(watch.tracked_paths, storable))
            text += f" To save that, text and samples included, pass {track}."
        ignore = self._passing("ignore", joined(watch.ignored_paths, names))
        return f"{text} If training does not depend on it, pass {ignore}."

    def _lacking(self, state: State, stored_by_user: Any) -> dict[str, str | None]:
        """Each name, with the path for `track` if that can store the value."""
        replaced = self._user_state.first_steps.caches
        whole = [saved["path"] for saved in state["now"] if tag_of(saved) == "state_dict"]
        unsaved = [
            saved["path"]
            for saved in state["now"]
            if not ("value" in saved or saved.get("is_handle") or saved.get("is_of_data") or saved["path"] in replaced)
            and not any(saved["path"][: len(path)] == path for path in whole)
        ]
        if not unsaved:
            return {}
        locator = self._user_state.watch.locator()
        theirs = _contents(stored_by_user)
        lacking = {}
        for path in unsaved:
            with suppress(LookupError):  # a hook has taken it away since
                key = locator.spot(path).keys[-1]
                if theirs.isdisjoint({("key", key), *_contents(locator.value(path), with_keys=False)}):
                    lacking[locator.name(path)] = name_for_track(locator, path)
        return lacking


def name_for_track(locator: Locator, path: Path) -> str | None:
    """What to give `track` for that value. None if it cannot store the value, or if the path leads nowhere."""
    with suppress(LookupError):
        node = locator.spot(path).node
        if _can_be_tracked(locator.value(path), was_unset=not node or node.form == "scalar"):
            is_new = node is None and type(path[-1]) is str
            return locator.name(path) + (MADE_LATER if is_new else "")
    return None


def _contents(value: Any, *, with_keys: bool = True) -> set[Any]:
    """Stands for the arrays and texts in it, and for the names under which it holds things."""
    nodes: dict[int, Node] = {}
    root = Describer(nodes, with_keys=False).describe(value)
    scalars = [root, *(child for node in nodes.values() for child in node.children.values())]
    keys = (("key", key) for node in nodes.values() for key in node.children if with_keys and type(key) is str)
    return {*keys, *(node.summary for node in scalars if node.summary and (node.form == "array" or node.kind is str))}


def _can_be_tracked(value: Any, *, was_unset: bool) -> bool:
    if isinstance(value, nn.Module):  # a resume could only load its state into one that is there
        return not was_unset
    try:
        Packer(_TRIED_BYTES, takes_objects=True).pack(value)
    except NotPlainError as error:
        return isinstance(error, TooLargeError)
    return True
