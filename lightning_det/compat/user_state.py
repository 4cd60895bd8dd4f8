"""Migrates the user's values as format 2 stored them: by the name of their holder, and without their start values."""

import ast
import re
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

from lightning_det.objects.paths import Path, name_of, step_to
from lightning_det.objects.saving import Saved
from lightning_det.state.user.stored import State

# Format 2's packed values, by the name of their holder and their key in it.
Places = dict[tuple[str, Any], Any]

_STEPS = re.compile(r"\[(\d+|'(?:[^'\\]|\\.)*'|\"[^\"]*\")\]|([^.\[\]]+)")
_DICT = "[]"
_ROOTS_OF_A_FIT = ("datamodule", "trainer", "loaders")


class Migration:
    def __init__(self, *, of_model: bool = False, loader: str = "loader", weights: Container[str] = ()) -> None:
        """With `of_model`, a name may start at the model. `loader` is what the root "loader" is now called.

        `weights` has the names of the model's tensors, since format 2 refers alike to those and to other objects.
        """
        self._weights = weights
        self._of_model = of_model
        self._loader = loader

    def values(self, places: Places) -> list[Saved]:
        values = []
        for (holder, key), packed in places.items():
            for path, name in self._paths(holder, key):
                saved = Saved(
                    path=path, name=name, value=self._value(packed, path), is_replaced=not _is_in_place(packed)
                )
                values.append(saved | Saved(key=key) if type(path[-1]) is tuple else saved)
        return values

    def path(self, holder: str, key: Any) -> Path:
        return next(self._paths(holder, key))[0]

    def _paths(self, holder: str, key: Any) -> Iterator[tuple[Path, str]]:
        """A name that may be a callback's or that of a module's attribute gives a path for each."""
        is_in_dict = holder.endswith(_DICT) and not holder.endswith(f"_modules{_DICT}")
        holder = holder.removesuffix(_DICT) if is_in_dict else holder.removesuffix(f"_modules{_DICT}")
        keys: list[Any] = []
        steps: list[Any] = []
        for subscript, attribute in _STEPS.findall(holder):
            keys.append(ast.literal_eval(subscript) if subscript else attribute.rstrip("'"))
            steps.append(step_to(keys[-1]) if subscript and type(keys[-1]) is str else keys[-1])
        last = [] if key is None else [step_to(key) if is_in_dict else key]
        name = name_of([*keys, *([] if key is None else [key])])
        if not self._of_model or (keys and (keys[0] in _ROOTS_OF_A_FIT or keys[0][:1].isupper())):
            yield (*self._with_root(steps), *last), name
        if self._of_model and not (keys and keys[0] in _ROOTS_OF_A_FIT):
            yield ("", *steps, *last), name

    def _with_root(self, steps: list[Any]) -> list[Any]:
        root, *rest = steps
        if root == "within":
            return [f"within[{rest[0]}].{rest[1]}", *rest[2:]]
        if self._of_model and rest and type(rest[0]) is int:  # one of several loaders, or of several such callbacks
            root = "train_dataloader" if root == "loaders" else root
            return [f"{root}_{rest[0]}" if rest[0] else root, *rest[1:]]
        return [self._loader if root == "loader" else root, *rest]

    def _value(self, packed: Any, path: Path) -> Any:
        if type(packed) is str:
            return _as_in_source(packed)
        if type(packed) is list:
            return [self._value(item, path) for item in packed]
        if type(packed) is dict:
            return {key: self._value(item, path) for key, item in packed.items()}
        match packed:
            case tuple(("reference", way, contents, "chosen from")):
                return "order", path if path[-1] == way[1] else self.path(*way), None, contents
            case tuple(("reference", way, None, view)):
                return self._reference(way, view)
            case tuple(("reference", _, contents, _)):
                return self._value(contents, path)
            case tuple((str(tag), *parts)) if tag in ("tuple", "deque", "set", "OrderedDict", "defaultdict"):
                return tag, *(self._value(part, path) for part in parts)
        return packed

    def _reference(self, way: tuple[Any, ...], view: Any) -> Any:
        if len(way) == 1 and way[0] in self._weights:
            return "reference", "tensor", way[0], view and tuple(view)
        if len(way) == 1:
            return "reference", "start", self.path(way[0], None), view and tuple(view)
        if way[0] == "now" and len(way) == 3 and type(way[2]) is not int:
            return "reference", "now", self.path(*way[1:])
        return "reference", "start", (*self.path(*way[:2]), *way[2:]), view and tuple(view)

    def of_pass(self, places: Places | None) -> dict[str, Any] | None:
        """Migrates the values that a sampler or a stream had at the start of a pass."""
        if places is None:
            return None
        return {"changes": self.values(places), "is_complete": False, "is_whole": True}

    def of_stream(self, old: dict[str, Any]) -> dict[str, Any]:
        """Migrates a stream's values.

        Its `partial` values lay beside one that could not be stored. So they get an owner with one unsaved value.
        """
        partial = [saved | Saved(owner=("partial",)) for saved in self.values(old["partial"])]
        lacking = [Saved(path=(*partial[0]["path"], ""), name="", digest=1, owner=("partial",))] if partial else []
        changes = self.values(old["attributes"]) + partial + lacking
        kept = {key: value for key, value in old.items() if key not in ("attributes", "partial")}
        return kept | {"changes": changes, "is_complete": False}


def _as_in_source(text: str) -> str:
    """The program's own string, if its code spells out this text. Later checkpoints then save it as an identifier."""
    copy = "".join(text)
    interned = sys.intern(copy)
    return text if interned is copy else interned


def _is_in_place(packed: Any) -> bool:
    """A value that the object was built with was stored as a reference with its new contents."""
    with suppress(TypeError, IndexError, KeyError):
        return type(packed) is tuple and packed[0] == "reference" and packed[2] is not None
    return False


def rngs_as_values(states: dict[str, Any]) -> list[Saved]:
    paths = {name: Migration().path(name, None) for name in states}
    return [Saved(path=paths[name], name=name, value=packed, is_replaced=False) for name, packed in states.items()]


def user_state(now: list[Saved], marks: dict[str, list[Saved]], *, has_data: bool = False) -> State:
    return {
        "now": now,
        "has_data": has_data,
        "is_complete": False,
        "marks": marks,
        "set_up_flags": [],
        "first_steps": {"replaced_each_step": [], "made_before_steps": [], "has_seen_two": False},
        "lost_earlier": [],
    }
