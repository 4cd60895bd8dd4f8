"""Gives an object another's contents, so that its aliases, its views and its type survive."""

import ctypes
from collections import deque
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from lightning_det.objects.generators import GENERATOR_TYPES, get_state, set_state

REFILLABLE = (dict, list, deque, set, torch.Tensor, np.ndarray, *GENERATOR_TYPES)


def is_cell(value: Any) -> bool:
    """A number in memory that processes share, as `multiprocessing.Value` makes."""
    return issubclass(type(value), Synchronized | ctypes._SimpleCData)


def refilled(live: Any, value: Any) -> Any:
    """`live` with the contents of `value`, or `value` itself where they do not fit into it."""
    if live is value:
        return live
    if is_cell(live) and isinstance(value, int | float):
        live.value = value
    elif isinstance(live, dict) and isinstance(value, dict):
        items = {key: refilled(live[key], item) if key in live else item for key, item in value.items()}
        live.clear()
        for key, item in items.items():  # a Counter's `update` would add
            live[key] = item
    elif isinstance(live, list | deque) and isinstance(value, list | deque):
        live.clear()
        live.extend(value)
    elif isinstance(live, set) and isinstance(value, set):
        live.clear()
        live.update(value)
    elif isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor) and _has_room(live, value):
        with torch.inference_mode(live.is_inference()):
            live.detach().copy_(value)
    elif isinstance(live, np.ndarray) and type(value) is np.ndarray and _has_room(live, value):
        live[...] = value
    elif isinstance(live, GENERATOR_TYPES) and type(live) is type(value):
        set_state(live, get_state(value))
    else:
        return value
    return live


def _has_room(live: Any, value: Any) -> bool:
    is_writable = is_dense(live) if isinstance(live, torch.Tensor) else live.flags.writeable
    return is_writable and (live.shape, live.dtype) == (value.shape, value.dtype)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether each element has memory of its own to be copied into, unlike in an expanded tensor."""
    if tensor.layout != torch.strided:
        return False
    return all(stride or size <= 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
