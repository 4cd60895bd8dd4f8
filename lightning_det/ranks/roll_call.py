"""Finds out whether all ranks have come to one place, where a collective might wait for ever."""

import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from lightning_det.mode import horovod_is_running

_SECONDS_BETWEEN_LOOKS = 0.002


def all_arrive(name: str, size: int, seconds: float) -> bool:
    """`name` is the same on all ranks, and is used once. Ranks of an unknown kind are trusted to come."""
    try:
        if dist.is_initialized():
            return _in_store(f"lightning_det/{name}", size, seconds)
        return _in_horovod(name, seconds) if horovod_is_running() else True
    except (RuntimeError, ValueError):  # a rank has left already
        return False


def _in_store(key: str, size: int, seconds: float) -> bool:
    store = dist.distributed_c10d._get_default_store()
    store.add(key, 1)
    seen = "all" if within(seconds, lambda: store.add(key, 0) >= size) else "some"
    # The first to decide does so for all, or a latecomer would count a rank that has given up.
    return store.compare_set(f"{key}/outcome", "", seen) == b"all"


def _in_horovod(name: str, seconds: float) -> bool:
    """Horovod matches collectives by name, so this one is in no other's way."""
    horovod = sys.modules["horovod.torch"]
    handle = horovod.allreduce_async(torch.zeros(1), name=name)
    if arrived := within(seconds, lambda: horovod.poll(handle)):
        horovod.synchronize(handle)
    return arrived


def within(seconds: float, has_happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (happened := has_happened()) and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return happened
