"""The tensors of a training run under the user's own names, listed quickly enough to do it in every step."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import is_, methodcaller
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
    """The parameters or the buffers of a list of modules. They are listed anew only when the members change."""

    def __init__(self, tables: list[tuple[str, dict[str, Any]]], listed: Callable[[dict[str, Any]], Named]) -> None:
        self._prefixes = [prefix for prefix, _ in tables]
        self._tables = [table for _, table in tables]
        self._listed = listed
        self._members: list[Any] = []
        self._named: Named = (), []

    def read(self) -> Named:
        members = list(chain.from_iterable(map(_VALUES, self._tables)))
        if not _are_same(members, self._members):
            tables = zip(self._prefixes, self._tables, strict=True)
            named = {prefix + key: item for prefix, table in tables for key, item in table.items() if item is not None}
            self._members, self._named = members, self._listed(named)
        return self._named


def _are_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _under_every_name(buffers: dict[str, Any]) -> Named:
    """Buffers may be one tensor now and two later, as after `self.best = self.last`."""
    return tuple(buffers), list(buffers.values())


def _shards_of_gathered(modules: Iterable[Any]) -> dict[int, Any]:
    """FSDP2 leaves its root gathered after a validation. The module then holds copies of the shards that train."""
    states = (module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state"))
    groups = (group for state in states for group in vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group])
    return {
        id(getattr(item._module_info.module, item._module_info.param_name)): item.sharded_param
        for group in filter(None, groups)
        for item in group.fsdp_params
    }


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
            self._parameters = _Table([(prefix, module._parameters) for prefix, module in named], self._each_once)
            self._buffers = _Table([(prefix, module._buffers) for prefix, module in named], _under_every_name)
        return self._modules

    def _each_once(self, parameters: dict[str, Any]) -> Named:
        shards, first = _shards_of_gathered(self._modules.values()), dict[int, str]()
        for name, item in parameters.items():
            first.setdefault(id(item), name)
        return tuple(first.values()), [shards.get(identity, parameters[name]) for identity, name in first.items()]

    def parameters(self) -> Named:
        self.modules()
        return self._parameters.read()

    def buffers(self) -> Named:
        self.modules()
        return self._buffers.read()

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
