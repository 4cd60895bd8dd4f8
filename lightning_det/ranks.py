"""Small messages between the ranks of a run."""

from typing import Any, TypeVar

import torch

T = TypeVar("T")

_held_barrier: list[Any] = []


class Ranks:
    def __init__(self, trainer: Any) -> None:
        self._strategy = trainer.strategy
        self.rank: int = trainer.global_rank
        self.size: int = trainer.world_size
        # Tensor-parallel peers share this number, as they share their batches.
        self.data_rank: int = (trainer.distributed_sampler_kwargs or {}).get("rank", 0)

    def from_first(self, value: T) -> T:
        return value if self.size == 1 else self._strategy.broadcast(value)

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        if hasattr(self._strategy, "all_gather_object"):
            return self._strategy.all_gather_object(value)
        if not torch.distributed.is_initialized():
            return [self._strategy.broadcast(value, source) for source in range(self.size)]
        values: list[Any] = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        _take_tensors_from_gloo()
        return values

    def collect(self, value: T) -> list[T | None]:
        """Every rank's value, on rank 0. One travels at a time, so that no device has to hold them all."""
        values: list[T | None] = [value]
        for source in range(1, self.size):
            received = self._strategy.broadcast(value if source == self.rank else None, source)
            values.append(received if self.rank == 0 else None)
        return values


def _take_tensors_from_gloo() -> None:
    """Gloo's threads free a collective's tensors after it has returned, and abort the process if Python is exiting.

    An exchange is the last thing that a fit does. A barrier owns all collectives that those threads still have, so they
    free nothing for as long as it is held.
    """
    if torch.distributed.get_backend() == "gloo":
        _held_barrier[:] = [barrier := torch.distributed.barrier(async_op=True)]
        barrier.wait()
