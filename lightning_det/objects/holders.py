"""Says which of an object's attributes are the user's state, and puts a value back into an object.

A holder is an object whose attributes count as state.
"""

import io
import logging
import queue
import socket
import threading
import types
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_det.hashing.class_caches import per_class
from lightning_det.objects.members import (
    MODULE_TABLES,
    attributes_of,
    builtin_base,
    fields_of,
    first_items,
    length_of,
    slots_of,
)
from lightning_det.objects.owners import is_defined_in, is_framework_class, is_from, is_standard_class, is_users_class
from lightning_det.objects.rngs import RNG_TYPES

# Stands for the value of an attribute or an item that does not exist.
ABSENT: Any = object()
# A list of this many numbers is a size, a colour or a triplet of indices.
_FEW_NUMBERS = 4

# A module's weights and modes, an optimizer's state and a loader's iterator are saved by other means.
_MODULES_OWN = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_initialize_hook", "_load_hook"})
_OPTIMIZERS_TABLES = ("state", "param_groups")
_OPTIMIZERS_OWN = frozenset({"defaults", "step", "_opt_called", "_zero_grad_profile_name"})
_LOADERS_OWN = frozenset({"_iterator", "_IterableDataset_len_called"})
_HOSTS_OWN: dict[type, frozenset[str]] = {}
_HANDLES = (
    *(io.IOBase, socket.socket, queue.Queue, logging.Handler),
    *(threading.Thread, threading.local, threading.Condition, type(threading.Lock()), type(threading.RLock())),
)


class PublicNumbers:
    """A holder with only the public numbers of a host's object, such as a trainer's `accumulate_grad_batches`."""

    def __init__(self, host: object) -> None:
        self.__dict__ = vars(host)


def is_list_of_numbers(value: Any) -> bool:
    """Whether it is a list or a deque of more than a few numbers, as a text's token ids are."""
    if builtin_base(type(value)) not in (list, deque) or length_of(value) <= _FEW_NUMBERS:
        return False
    return all(map(_is_number, first_items(value, _FEW_NUMBERS + 1)))


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | np.number) or (is_array(item) and item.ndim == 0)


def is_array(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) or (issubclass(type(value), np.ndarray) and value.dtype != object)


@per_class
def is_holder(kind: type) -> bool:
    """A queue or a thread is no holder, for example: another process that got its attributes would hang."""
    if issubclass(kind, Namespace | types.SimpleNamespace):
        return True
    if issubclass(kind, (type, types.ModuleType, Enum, torch.Tensor, np.ndarray, np.generic, *_HANDLES)):
        return False
    if issubclass(kind, (_BaseDataLoaderIter, *RNG_TYPES)):
        return False
    if is_standard_class(kind) or is_defined_in(("pandas",), kind):
        return False
    return bool(kind.__dictoffset__ or slots_of(kind))


_is_framework_class = per_class(is_framework_class)


def hide_attributes(kind: type, names: Iterable[str]) -> None:
    """For a host: these attributes of its own class are no state of the user's."""
    _HOSTS_OWN[kind] = frozenset(names)


@per_class
def _hidden_in(kind: type) -> frozenset[str]:
    if issubclass(kind, nn.Module):
        return _MODULES_OWN
    if issubclass(kind, torch.optim.Optimizer):
        return _OPTIMIZERS_OWN
    return _LOADERS_OWN if issubclass(kind, DataLoader) else frozenset()


@per_class
def _is_training_part(kind: type) -> bool:
    return issubclass(kind, nn.Module | Dataset | DataLoader | Sampler)


@per_class
def _is_handle(kind: type) -> bool:
    return issubclass(kind, _HANDLES)


@per_class
def _may_be_a_client(kind: type) -> bool:
    return not (is_users_class(kind) or _is_training_part(kind) or issubclass(kind, Namespace | types.SimpleNamespace))


def is_client(holder: Any) -> bool:
    """Whether it is a library's object with a lock, a socket or the like. Such an object belongs to one process."""
    return _may_be_a_client(type(holder)) and any(map(_is_handle, map(type, list(attributes_of(holder).values()))))


def members_of(holder: Any, *, with_tensors: bool = False) -> dict[str, Any]:
    """The attributes that are state, by name. A module's tensors and an optimizer's tables need `with_tensors`."""
    kind: type = type(holder)
    members = fields_of(holder)
    if kind is PublicNumbers:
        return {name: item for name, item in members.items() if name[0] != "_" and isinstance(item, int | float | None)}
    if issubclass(kind, nn.Module):
        for table in MODULE_TABLES if with_tensors else ("_modules",):
            if isinstance(members.get(table), dict):  # a scripted module's tables are no dicts
                members.update(members[table])
    elif issubclass(kind, torch.optim.Optimizer) and not with_tensors:
        members = {name: item for name, item in members.items() if name not in _OPTIMIZERS_TABLES}
    for name in (_HOSTS_OWN.get(kind) or _hidden_in(kind)).intersection(members):
        del members[name]
    if "_defaults" in members and is_users_class(kind) and is_from(("torchmetrics",), "Metric", holder):
        # A metric's states have their own component.
        return {name: item for name, item in members.items() if name[0] != "_" and name not in members["_defaults"]}
    if _is_framework_class(kind):
        return _users_parts(kind, members)
    return members


def _users_parts(kind: type, members: dict[str, Any]) -> dict[str, Any]:
    """The models and data that a framework's object holds. A loader's wrapper, as Fabric's, also counts passes."""
    wraps_loader = any(issubclass(type(item), DataLoader) for item in members.values())
    counts_passes = wraps_loader and not is_defined_in(("tqdm",), kind)
    return {
        name: item
        for name, item in members.items()
        if _is_training_part(type(item)) or (counts_passes and type(item) is int)
    }


def child_of(holder: Any, key: Any) -> Any:
    """The item or the attribute, or ABSENT."""
    base = builtin_base(type(holder))
    if base is dict:
        return dict.get(holder, key, ABSENT)
    if base:
        return base.__getitem__(holder, key) if type(key) is int and key < length_of(holder) else ABSENT
    return members_of(holder, with_tensors=True).get(key, ABSENT)


def assign(holder: Any, key: Any, value: Any) -> None:
    """Sets an item or an attribute, or deletes it for ABSENT. The holder's own `__setattr__` does not run."""
    if builtin_base(type(holder)):
        table = holder
    elif key in slots_of(type(holder)):
        _assign_slot(holder, key, value)
        return
    else:
        table = _table_for(holder, key, value)
    if value is ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _assign_slot(holder: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        object.__delattr__(holder, name)
    else:
        object.__setattr__(holder, name, value)


def _table_for(holder: Any, name: str, value: Any) -> dict[str, Any]:
    attributes = attributes_of(holder)
    if not issubclass(type(holder), nn.Module):
        return attributes
    for table in MODULE_TABLES:
        if name in attributes[table]:
            return attributes[table]
    if issubclass(type(value), nn.Module):
        attributes.pop(name, None)
        return attributes["_modules"]
    return attributes
