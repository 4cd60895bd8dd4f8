"""What tells one fit from another. The folder gets digests alone, since an argument may be a secret."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Mapping, Sized
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_det.autoresume import files
from lightning_det.autoresume.errors import FolderError
from lightning_det.autoresume.saves import VERSION, refuse_newer_format
from lightning_det.hashing import fingerprint

# Each value stands under the words that an error has for it. Its `repr` must be the same in every process.
Described = dict[str, Any]

_ARGUMENTS = sys.argv[1:]  # before the script can rewrite them


def _digests(described: Described) -> dict[str, str]:
    return {name: hashlib.sha256(ascii(value).encode()).hexdigest()[:32] for name, value in described.items()}


@cache
def _code_of_script() -> str | None:
    """It is read once, since the file may be edited between two fits. A notebook has none."""
    path = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return code_in(path.read_bytes()) if path.is_file() else None


def code_in(script: bytes) -> str:
    """Without its comments and layout."""
    try:
        return ast.unparse(ast.parse(script))
    except (SyntaxError, ValueError):  # it is compiled, or being edited
        return script.hex()


def _seed() -> int | None:
    """A generator that nobody seeded starts from 64 random bits."""
    return torch.initial_seed() if torch.initial_seed() < 2**32 else None


def of_program(*, with_arguments: bool) -> Described:
    described: Described = {"the script's code": _code_of_script(), "the seed": _seed()}
    return described | ({"the script's arguments": _ARGUMENTS} if with_arguments else {})


def of_model(model: nn.Module) -> Described:
    """Only torch's own layers are known to describe themselves alike in every process."""
    layers = [
        (name, type(layer).__name__, layer.extra_repr() if type(layer).__module__.startswith("torch.nn.") else "")
        for name, layer in model.named_modules()
    ]
    shapes = [
        (name, None if nn.parameter.is_lazy(each) else list(each.shape)) for name, each in model.named_parameters()
    ]
    return {"the model": (layers, shapes)}


def of_data(dataset: Any, sampler: Any = None) -> Described:
    """What can be seen without running the code that loads a sample. It tells the folds of a dataset apart."""
    size = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else None
    parts: list[Any] = [sampler.indices] if isinstance(sampler, SubsetRandomSampler) else []
    while isinstance(dataset, Subset):
        parts.append(dataset.indices)
        dataset = dataset.dataset
    if isinstance(dataset, TensorDataset | torch.Tensor):
        parts.append(dataset.tensors if isinstance(dataset, TensorDataset) else dataset)
    return {"the data": (size, None if _seed() is None else fingerprint(parts))}


def of_attributes(owner: object, prefix: str) -> Described:
    """Its whole numbers and its datasets, such as a fold's number and rows. A float may be a clock's reading."""
    attributes = vars(owner)
    numbers = numbers_in({name: value for name, value in attributes.items() if type(value) is int}, prefix)
    return numbers | {prefix + name: of_data(value) for name, value in attributes.items() if isinstance(value, Dataset)}


def of_optimizers(optimizers: Iterable[Any]) -> Described:
    """By their constructors' arguments, since a callback that unfreezes layers changes the groups of a resume."""
    return {"the optimizers": [(type(each).__name__, numbers_in(getattr(each, "defaults", {}))) for each in optimizers]}


def numbers_in(settings: Mapping[Any, Any], prefix: str = "") -> Described:
    """Text is left out, as it often names a place or a time. So is a count of workers, which may go by the node."""
    found: Described = {}
    for key, value in settings.items():
        if str(key).endswith("workers"):
            continue
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, Real):
            found[f"{prefix}{key}"] = str(value)
        elif isinstance(value, list | tuple) and all(isinstance(item, Real) for item in value):
            found[f"{prefix}{key}"] = list(map(str, value))
    return found


class Configuration:
    """A host describes its fit in stages, each before it loads what depends on that. Only rank 0 comes here."""

    def __init__(self, fit: Path) -> None:
        self._path = fit / "configuration.json"
        self._own: dict[str, dict[str, str]] = {}
        self.is_other = False  # than that of an earlier start, which had saved nothing

    def add(self, stage: str, described: Described, *, has_saves: bool) -> None:
        own = _digests(described)
        self._own[stage] = own
        if not self._path.exists():
            return
        contents = files.read_json(self._path) or {}
        refuse_newer_format(contents, self._path)
        stored = contents.get(stage, {})
        differing = [name for name in own | stored if own.get(name) != stored.get(name)]
        self.is_other |= bool(differing)
        if differing and has_saves:
            cause = f"it differs in {', '.join(differing)}" if contents else f"its {self._path.name} is damaged"
            raise FolderError(
                f"{self._path.parent} holds a fit of another script or configuration: {cause}. Nothing in it was "
                f"changed. Give this job its own folder. Or, to go on with that fit all the same, delete {self._path}."
            )

    def is_stored(self, stage: str, described: Described) -> bool:
        return (files.read_json(self._path) or {}).get(stage) == _digests(described)

    def write(self) -> None:
        contents = {"version": VERSION, **self._own}
        if files.read_json(self._path) != contents:
            self._path.parent.mkdir(exist_ok=True)
            files.write_json(self._path, contents)
            files.sync_folder(self._path.parent.parent)
