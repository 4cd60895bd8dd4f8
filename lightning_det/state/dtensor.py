"""A process's first random operator on a DTensor gives every rank the generator of rank 0. A run must do that once."""

import sys
from typing import Any

import torch

_MODULE = "torch.distributed.tensor._random"


class DTensorSeeding:
    """Comes before the generators in the order of restoring."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        return {"has_synced": getattr(sys.modules.get(_MODULE), "_rng_tracker", None) is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["has_synced"] and self._device.type != "cpu" and torch.distributed.is_initialized():
            from torch.distributed.tensor import DeviceMesh
            from torch.distributed.tensor._random import manual_seed

            world: Any = torch.distributed.group.WORLD
            manual_seed(torch.initial_seed(), DeviceMesh.from_group(world, self._device.type))
