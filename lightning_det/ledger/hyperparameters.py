"""What the optimizers' groups hold beside the parameters: the learning rates and the other hyperparameters."""

import marshal
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from lightning_det.hashing.definition import digest_text
from lightning_det.ledger.tensors import Named, State, flattened, rate_name

_ELSEWHERE = ("params", "param_names", "lr")
_BLANKED = dict.fromkeys(_ELSEWHERE)
_LITERALS = (type(None), bool, int, float, str)

Groups = Sequence[list[dict[str, Any]]]  # by optimizer


class OptimizerSettings:
    """Most steps leave the settings as they were, or change only the rates."""

    def __init__(self) -> None:
        self._latest: dict[Any, tuple[bytes, Named]] = {}

    def read(self, groups_by_optimizer: Groups) -> State:
        rates = []
        others = []
        for groups in groups_by_optimizer:
            rates.append([group.get("lr") for group in groups])
            others.append([{**group, **_BLANKED} for group in groups])
        return {"lr": self._named(_rates, rates), "hyperparameter": self._named(_hyperparameters, others)}

    def _named(self, name_values: Callable[[Any], Named], values: Any) -> Named:
        try:
            # Unlike `==`, these bytes tell 1 from 1.0 and True. Version 2 does not mind which objects are shared.
            exact = marshal.dumps(values, 2)
        except ValueError:  # a tensor or another object, which may change in place
            return name_values(values)
        latest = self._latest.get(name_values)
        if not latest or latest[0] != exact:
            latest = self._latest[name_values] = exact, name_values(values)
        return latest[1]


def _rates(rates_by_optimizer: list[list[Any]]) -> Named:
    named = {
        rate_name(number, group_number): rate
        for number, rates in enumerate(rates_by_optimizer)
        for group_number, rate in enumerate(rates)
    }
    return flattened(tuple(named), list(named.values()))


def _hyperparameters(groups_by_optimizer: Groups) -> Named:
    """Each key has one digest for all of an optimizer's groups, as there may be a group for each tensor."""
    found: dict[str, Any] = {}
    for number, groups in enumerate(groups_by_optimizer):
        for key in sorted(set(chain.from_iterable(groups)).difference(_ELSEWHERE), key=str):
            name = f"optimizers[{number}].{key}"
            tensors: list[torch.Tensor] = []
            found[name] = digest_text(ascii([_plain(group.get(key), tensors) for group in groups]))
            for place, tensor in enumerate(tensors):
                found[f"{name}[{place}]"] = tensor
    return tuple(found), list(found.values())


def _plain(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Tuples become lists, as a checkpoint may make them. Tensors go into `tensors`: reading one waits for a GPU."""
    if type(value) in _LITERALS:
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, tensors) for item in value]
    if isinstance(value, dict):
        return [_plain(item, tensors) for item in value.items()]
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist(), tensors)
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    return "object"
