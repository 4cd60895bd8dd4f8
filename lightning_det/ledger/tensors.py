"""The tensors of a training run under the user's own names, listed quickly enough to do it in every step."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from operator import is_, methodcaller
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_det.hashing import digest_float, leaves
from lightning_det.ledger.order import Order
from lightning_det.ledger.partitions import inner_optimizer, partitions_of, shards_of_placeholders

Named = tuple[tuple[str, ...], list[Any]]
State = dict[str, Named]  # by kind

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_VALUES = methodcaller("values")
# FSDP and DeepSpeed mark the tensors that they manage with these attributes.
_MARKS_OF_ENGINES = ("_is_flat_param", "_fsdp_flattened", "ds_id", "ds_tensor")


def without_wrappers(name: str) -> str:
    """A tensor's or module's name as it is without `torch.compile`, FSDP and activation checkpointing."""
    return _WRAPPERS.sub("", name)


def local_optimizer(optimizer: Any) -> Any:
    """ZeRO keeps this rank's share of the state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


def parameters_of(optimizer: Any) -> list[nn.Parameter]:
    parameters: list[nn.Parameter] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def trained_by(optimizer: Any) -> list[Any]:
    """The tensors that the optimizer's state belongs to."""
    return partitions_of(optimizer) or parameters_of(optimizer)


def rate_name(optimizer_number: int, group_number: int) -> str:
    return f"optimizers[{optimizer_number}].param_groups[{group_number}]"


def _name_by_position(number: int) -> str:
    return f"optimizer parameter {number}"


def is_empty(tensor: torch.Tensor) -> bool:
    return not is_lazy(tensor) and (tensor.is_meta or not tensor.numel())


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided


def memory_of(tensor: torch.Tensor) -> Any:
    """A key that a tensor shares with its `detach()`."""
    return (tensor.data_ptr(), tensor.numel()) if _is_ordinary(tensor) else id(tensor)


def _is_users_own(tensor: torch.Tensor) -> bool:
    return _is_ordinary(tensor) and not is_empty(tensor) and vars(tensor).keys().isdisjoint(_MARKS_OF_ENGINES)


class _Values:
    """The values of one small table in each module, as they are now. Most of those tables are empty, and stay so."""

    def __init__(self, tables: list[Any]) -> None:
        self._tables = tables
        self._are_dicts = all(isinstance(table, dict) for table in tables)  # a TorchScript module's are not
        self._sort()

    def _sort(self) -> None:
        self._empty = [table for table in self._tables if self._are_dicts and not table]
        self._views = [table.values() for table in self._tables if not self._are_dicts or table]

    def read(self) -> list[Any]:
        if not self._are_dicts or any(self._empty):
            self._sort()
        return list(chain.from_iterable(self._views))


class _Table:
    """The parameters or the buffers of a list of modules. Names are rebuilt only when the members change.

    The table keeps only the tensors' ids, so that a tensor which a step replaces is freed at once.
    """

    def __init__(self, modules: list[tuple[str, nn.Module]], order: Order | None, *, of_parameters: bool) -> None:
        self._order = order
        self._positions: list[int] = []
        self._modules = modules
        self._of_parameters = of_parameters
        tables = ((prefix, module._parameters if of_parameters else module._buffers) for prefix, module in modules)
        self._tables: list[tuple[str, Any]] = list(tables)
        self._values = _Values([table for _, table in self._tables])
        self.members: list[int] | None = None  # a new list after each change
        self._names: tuple[str, ...] = ()
        self._kept: list[bool] = []
        self._shards: dict[int, Any] = {}

    def read(self) -> Named:
        values = self._values.read()
        if (members := list(map(id, values))) != self.members:
            self._plan(values, members)
        if self._shards:
            values = list(map(self._shards.get, members, values))
        values = list(compress(values, self._kept))
        return self._names, list(map(values.__getitem__, self._positions)) if self._order else values

    def _plan(self, values: list[Any], members: list[int]) -> None:
        """Lists a tied parameter once, but a shared buffer under each name: it may be one tensor now and two later."""
        self.members = members
        self._kept = [value is not None for value in values]
        if self._of_parameters:
            first_use = {member: number for number, member in reversed(list(enumerate(members)))}
            self._kept = [kept and first_use[members[number]] == number for number, kept in enumerate(self._kept)]
            self._shards = _shards_of_gathered(module for _, module in self._modules) | shards_of_placeholders(values)
        names = (prefix + key for prefix, table in self._tables for key, _ in table.items())
        self._names = tuple(compress(names, self._kept))
        if self._order:
            self._positions = self._order.positions(self._names)
            self._names = tuple(map(self._names.__getitem__, self._positions))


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
        self._module = module
        self.optimizers = optimizers
        self._child_tables = _Values([])
        self._children: list[Any] | None = None
        self._modules: dict[str, nn.Module] = {}
        self._names_by_id: dict[int, str] = {}
        self._optimized: _Optimized | None = None
        self._module_order: Order | None = None
        self._optimized_order: Order | None = None
        self._outside: Named = (), []
        self._outside_found_for: list[int] | None = None
        self._members_at_last_state: list[int] | None = None

    def list_module_in(self, order: Order) -> None:
        """A tied parameter has the name of its first use, so names may change too."""
        self._module_order = order
        self._children = None
        self._names_by_id = {}
        self._optimized = None

    def list_optimized_in(self, order: Order) -> None:
        self._optimized_order = order
        self._optimized = None

    def in_order(self, optimized: list[Any]) -> list[Any]:
        """Parameters of the optimizers, as the fingerprints list them."""
        if not self._optimized_order:
            return optimized
        return [optimized[position] for position in self._optimized_order.positions(self.names_of(optimized))]

    def with_compared_gradients(self, optimized: list[Any]) -> list[Any]:
        """Leaves out copies outside the module: until the optimizer's step, they hold the last step's gradient."""
        outside = set(map(id, self._outside[1]))
        return self.in_order([item for item in optimized if id(item) not in outside] if outside else optimized)

    def groups(self) -> list[list[dict[str, Any]]]:
        """Each optimizer's parameter groups, as the fingerprints list them."""
        return [self._groups_in_order(optimizer.param_groups) for optimizer in self.optimizers()]

    def _groups_in_order(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self._optimized_order:
            return groups
        names = [self.names_of(group["params"][:1]) for group in groups]
        firsts = [first[0] if first else "" for first in names]
        return [groups[position] for position in self._optimized_order.positions(firsts)]

    def modules(self) -> dict[str, nn.Module]:
        """The modules by their prefix, such as `encoder.conv.`, without what wrappers add to it."""
        if self._child_tables.read() != self._children:
            named = [
                (without_wrappers(f"{name}.".lstrip(".")), module) for name, module in self._module.named_modules()
            ]
            if order := self._module_order:
                named = [named[position] for position in order.positions([prefix for prefix, _ in named])]
            self._modules = dict(named)
            self._child_tables = _Values([module._modules for _, module in named])
            self._children = self._child_tables.read()
            self._parameters = _Table(named, order, of_parameters=True)
            self._buffers = _Table(named, order, of_parameters=False)
        return self._modules

    def parameters(self) -> Named:
        self.modules()
        return self._parameters.read()

    def buffers(self) -> Named:
        self.modules()
        return self._buffers.read()

    def outside(self) -> Named:
        """What the optimizers train and the module does not hold, such as float32 copies of its weights."""
        return self._outside_of(self.parameters(), self.buffers())

    def _outside_of(self, parameters: Named, buffers: Named) -> Named:
        optimized = list(chain.from_iterable(map(parameters_of, self.optimizers())))
        members = list(map(id, chain(optimized, parameters[1])))
        if members != self._outside_found_for:
            self._outside_found_for = members
            held = set(map(memory_of, chain(parameters[1], buffers[1])))
            engines = filter(inner_optimizer, self.optimizers())
            held.update(memory_of(item) for engine in engines for item in parameters_of(engine))
            found = {
                _name_by_position(number): item
                for number, item in enumerate(optimized)
                if _is_users_own(item) and memory_of(item) not in held
            }
            self._outside = tuple(found), list(found.values())
        return self._outside

    def state(self) -> State:
        names, parameters = self.parameters()
        buffers = self._buffers.read()
        optimizers = self.optimizers()
        if not (self._optimized and self._optimized.holds_for(optimizers)):
            self._optimized = _Optimized(optimizers, self)
            self._members_at_last_state = None
        if self._members_at_last_state is not self._parameters.members:
            self._members_at_last_state = self._parameters.members
            self._outside_of((names, parameters), buffers)
        optimized = self._optimized
        if self._outside[0] or optimized.partitions:
            names = names + self._outside[0] + self.names_of(optimized.partitions)
            parameters = parameters + self._outside[1] + optimized.partitions
        return {"param": (names, parameters), "buffer": buffers, "optimizer": optimized.state()}

    def names_of(self, parameters: list[Any]) -> tuple[str, ...]:
        try:
            return tuple(map(self._names_by_id.__getitem__, map(id, parameters)))
        except KeyError:
            optimized = chain.from_iterable(map(parameters_of, self.optimizers()))
            self._names_by_id = {id(item): _name_by_position(number) for number, item in enumerate(optimized)}
            partitions = chain.from_iterable(map(partitions_of, self.optimizers()))
            self._names_by_id |= {id(item): f"partition {number}" for number, item in enumerate(partitions)}
            self._names_by_id |= {id(item): name for name, item in zip(*self.parameters(), strict=True)}
            return tuple(self._names_by_id.setdefault(id(item), "unnamed parameter") for item in parameters)


class _Optimized:
    """What the optimizers train, and each one's table of state. Looking those up and naming them is slow."""

    def __init__(self, optimizers: Sequence[Any], tensors: Tensors) -> None:
        self._names_of = tensors.names_of
        self._has_engine = any(map(inner_optimizer, optimizers))
        self._members = self._members_of(optimizers)
        self.partitions = list(chain.from_iterable(map(partitions_of, optimizers)))
        pairs = [
            (item, optimizer.state.get(item))
            for optimizer in map(local_optimizer, optimizers)
            for item in tensors.in_order(trained_by(optimizer))
        ]
        # Pruning renames parameters, so every process names them all now, whether they have state or not.
        tensors.names_of([item for item, _ in pairs])
        self._owners = [item for item, state in pairs if state is not None]
        self._states = [state for _, state in pairs if state is not None]
        self._keys: tuple[list[int], list[Any]] | None = None
        self._names: tuple[str, ...] = ()

    def _members_of(self, optimizers: Sequence[Any]) -> list[Any]:
        members = []
        for optimizer in optimizers:
            local = local_optimizer(optimizer)
            members.append(local)
            members += parameters_of(optimizer)
            if self._has_engine or local is not optimizer:
                members += trained_by(local)
            members += local.state
            members += local.state.values()
        return members

    def holds_for(self, optimizers: Sequence[Any]) -> bool:
        members = self._members_of(optimizers)
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def state(self) -> Named:
        keys = list(map(len, self._states)), list(chain.from_iterable(self._states))
        if keys != self._keys:
            owners = zip(self._names_of(self._owners), self._states, strict=True)
            self._names = tuple(f"{name}.{key}" for name, state in owners for key in state)
            self._keys = keys
        return flattened(self._names, list(chain.from_iterable(map(_VALUES, self._states))))


def flattened(names: tuple[str, ...], values: list[Any]) -> Named:
    """Only tensors and digests can be hashed, so numbers become digests and lists become their items."""
    if all(issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return names, values
    if all(type(value) is float for value in values):
        return names, list(map(digest_float, values))
    found = list(map(leaves, values, names))
    return tuple(name for one in found for name in one.names), [value for one in found for value in one.values]
