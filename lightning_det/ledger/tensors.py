"""The tensors of a training run under the user's own names, listed quickly enough to do it in every step."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from lightning_det.fingerprint import digest_float, leaves

Named = tuple[tuple[str, ...], list[Any]]
State = dict[str, Named]  # by kind

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_VALUES = methodcaller("values")  # a TorchScript module's tables are no dicts


def local_optimizer(optimizer: Any) -> Any:
    """ZeRO keeps this rank's share of the state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class _Table:
    """The parameters or the buffers of a list of modules. Names are rebuilt only when the members change."""

    def __init__(self, tables: list[tuple[str, dict[str, Any]]]) -> None:
        self._prefixes = [prefix for prefix, _ in tables]
        self._tables = [table for _, table in tables]
        self._members: list[int] | None = None
        self._names: tuple[str, ...] = ()
        self._kept: list[int] = []

    def read(self) -> Named:
        values = list(chain.from_iterable(map(_VALUES, self._tables)))
        if (members := list(map(id, values))) != self._members:
            tables = zip(self._prefixes, self._tables, strict=True)
            names = [prefix + key for prefix, table in tables for key, _ in table.items()]
            first_use = {member: number for number, member in reversed(list(enumerate(members)))}
            self._kept = sorted(number for number in first_use.values() if values[number] is not None)
            self._members, self._names = members, tuple(names[number] for number in self._kept)
        return self._names, [values[number] for number in self._kept]


class Tensors:
    def __init__(self, module: nn.Module, optimizers: Callable[[], Sequence[Any]]) -> None:
        self._module, self.optimizers = module, optimizers
        self._child_tables: list[dict[str, Any]] = []
        self._children: list[Any] | None = None
        self._modules: dict[str, nn.Module] = {}
        self._names_by_id: dict[int, str] = {}
        self._optimizer_names: dict[tuple[Any, ...], tuple[str, ...]] = {}

    def modules(self) -> dict[str, nn.Module]:
        """By their prefix, such as `encoder.conv.`, without what wrappers add to it."""
        children = list(chain.from_iterable(map(_VALUES, self._child_tables)))
        if children != self._children:
            named = [
                (_WRAPPERS.sub("", f"{name}.".lstrip(".")), module) for name, module in self._module.named_modules()
            ]
            self._modules = dict(named)
            self._child_tables = [module._modules for _, module in named]
            self._children = list(chain.from_iterable(table.values() for table in self._child_tables))
            self._parameters = _Table([(prefix, module._parameters) for prefix, module in named])
            self._buffers = _Table([(prefix, module._buffers) for prefix, module in named])
        return self._modules

    def parameters(self) -> Named:
        self.modules()
        return self._parameters.read()

    def state(self) -> dict[str, Named]:
        self.modules()
        return {"param": self._parameters.read(), "buffer": self._buffers.read(), "optimizer": self._optimizer_state()}

    def names_of(self, parameters: list[Any]) -> tuple[str, ...]:
        try:
            return tuple(map(self._names_by_id.__getitem__, map(id, parameters)))
        except KeyError:
            optimized = chain.from_iterable(map(parameters_of, self.optimizers()))
            self._names_by_id = {id(item): f"optimizer parameter {number}" for number, item in enumerate(optimized)}
            self._names_by_id |= {id(item): name for name, item in zip(*self.parameters(), strict=True)}
            return tuple(self._names_by_id.setdefault(id(item), "unnamed parameter") for item in parameters)

    def _optimizer_state(self) -> Named:
        parameters, states = [], []
        for optimizer in map(local_optimizer, self.optimizers()):
            members = parameters_of(optimizer)
            parameters += members
            states += [optimizer.state.get(parameter) or {} for parameter in members]
        layout = (self.names_of(parameters), *map(tuple, states))
        if layout not in self._optimizer_names:
            pairs = zip(layout[0], states, strict=True)
            self._optimizer_names = {layout: tuple(f"{name}.{key}" for name, state in pairs for key in state)}
        return _flattened(self._optimizer_names[layout], list(chain.from_iterable(map(_VALUES, states))))

    def learning_rates(self) -> Named:
        rates = {
            f"optimizers[{number}].param_groups[{group_number}]": group.get("lr")
            for number, optimizer in enumerate(self.optimizers())
            for group_number, group in enumerate(optimizer.param_groups)
        }
        return _flattened(tuple(rates), list(rates.values()))


def _flattened(names: tuple[str, ...], values: list[Any]) -> Named:
    """Only tensors and digests can be hashed, so numbers become digests and lists become their items."""
    if all(issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return names, values
    if all(type(value) is float for value in values):
        return names, list(map(digest_float, values))
    found = list(map(leaves, values, names))
    return tuple(name for one in found for name in one.names), [value for one in found for value in one.values]
