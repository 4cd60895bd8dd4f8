"""The user's models and optimizers, without what Fabric, Accelerate, DDP and the compiler have wrapped them in."""

from collections.abc import Mapping
from itertools import chain
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_det.loop.fabric import is_fabric_module
from lightning_det.loop.variables import variables_of
from lightning_det.objects.search import find


class Trained:
    def __init__(self, models: Any, optimizers: Any) -> None:
        self._given = _by_name(models, nn.Module, "model")
        self.models = list(map(_inner_module, self._given.values()))
        self.optimizers = list(map(_inner_optimizer, _by_name(optimizers, torch.optim.Optimizer, "optimizer").values()))
        self._wrappers: list[DistributedDataParallel] = []
        self.model = self.models[0] if isinstance(models, nn.Module) else nn.Module()
        if not isinstance(models, nn.Module):
            self.model._modules.update(zip(self._given, self.models, strict=True))

    @property
    def device(self) -> torch.device:
        devices = (item.device for item in chain(self.model.parameters(), self.model.buffers()))
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def look_for_wrappers(self, frame: FrameType) -> None:
        """The script may have passed the model inside a DDP that one of its variables leads to."""
        if dist.is_available() and dist.is_initialized():
            variables = frame.f_globals | variables_of(frame)
            self._wrappers += find(variables, DistributedDataParallel, [self.model]).values()

    def find_ddp_models(self) -> list[DistributedDataParallel]:
        """In the order of their parameters, as on all ranks."""
        numbers = {id(parameter): number for number, parameter in enumerate(self.model.parameters())}
        modules = (module for given in self._given.values() for module in given.modules())
        found = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if numbers.keys() - {id(parameter) for model in found for parameter in model.parameters()}:
            found += self._wrappers
        held = {model: [numbers[id(item)] for item in model.parameters() if id(item) in numbers] for model in found}
        return sorted(filter(held.__getitem__, held), key=held.__getitem__)


def _by_name(given: Any, kind: type, argument: str) -> dict[str, Any]:
    named = (
        given if isinstance(given, Mapping) else dict(enumerate(given if isinstance(given, list | tuple) else [given]))
    )
    wrong = [type(item).__name__ for item in named.values() if not isinstance(item, kind)] if named else ["nothing"]
    if wrong:
        raise TypeError(
            f"{argument} must be a torch {kind.__name__}, or a list or dict of them, and got {wrong[0]}. "
            "Write DeterministicLoop(model, optimizer) or DeterministicLoop([first, second], [optimizer, other])."
        )
    return {str(name): item for name, item in named.items()}


def _inner_module(module: Any) -> nn.Module:
    if is_fabric_module(module) or isinstance(module, DistributedDataParallel | nn.DataParallel):
        return _inner_module(module.module)
    return _inner_module(module._orig_mod) if "_orig_mod" in module._modules else module


def _inner_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """A wrapper does not run `Optimizer.__init__`, and so has no hooks of its own."""
    if "_optimizer_step_post_hooks" in vars(optimizer):
        return optimizer
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer):
            return _inner_optimizer(inner)
    raise TypeError(
        f"The steps of a {type(optimizer).__name__} cannot be followed, as it has not run Optimizer.__init__. "
        "Pass the optimizer that it wraps."
    )
