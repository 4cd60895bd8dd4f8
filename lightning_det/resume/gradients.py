"""Gradients that a later optimizer step will still use, as inside an accumulation window."""

import weakref
from typing import Any

import torch

from lightning_det.ledger.tensors import Tensors, parameters_of


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor).detach()


class Gradients:
    def __init__(self, trainer: Any, tensors: Tensors) -> None:
        self._trainer, self._tensors = trainer, tensors
        self._spent: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._hooks: list[Any] = []

    def watch(self) -> None:
        """Under manual optimisation, only the optimizers' steps tell which gradients are used up."""
        if not self._trainer.lightning_module.automatic_optimization:
            self._hooks = [
                optimizer.register_step_post_hook(self._after_step) for optimizer in self._trainer.optimizers
            ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._note_spent(parameters_of(optimizer))

    def _note_spent(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                self._spent[id(parameter)] = weakref.ref(gradient), gradient._version

    def _with_gradient(self) -> list[Any]:
        return [item for each in self._trainer.optimizers for item in parameters_of(each) if item.grad is not None]

    def unspent(self) -> list[Any]:
        return [parameter for parameter in self._with_gradient() if not self._is_spent(parameter)]

    def _is_spent(self, parameter: Any) -> bool:
        spent = self._spent.get(id(parameter))
        return spent is not None and spent[1] == parameter.grad._version and spent[0]() is parameter.grad

    def capture(self, *, accumulating: bool) -> dict[str, Any]:
        manual = not self._trainer.lightning_module.automatic_optimization
        pending = self.unspent() if manual or accumulating else []
        present = set(map(id, self._with_gradient()))
        return {
            "pending": dict(zip(self._tensors.names_of(pending), [local(item.grad) for item in pending], strict=True)),
            # `zero_grad(set_to_none=False)` keeps these, and an optimizer treats zeros and None differently.
            "present": "".join("01"[id(item) in present and not item.grad.is_sparse] for item in self._optimized()),
        }

    def _optimized(self) -> list[Any]:
        return [parameter for optimizer in self._trainer.optimizers for parameter in parameters_of(optimizer)]

    def restore(self, saved: dict[str, Any]) -> None:
        parameters = self._optimized()
        flags = saved["present"].ljust(len(parameters))
        for name, parameter, flag in zip(self._tensors.names_of(parameters), parameters, flags, strict=False):
            gradient = saved["pending"].get(name)
            if gradient is not None and gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device, copy=True)
            elif gradient is not None and gradient.shape == local(parameter).shape:
                parameter.grad = torch.zeros_like(parameter)
                local(parameter.grad).copy_(gradient)
            elif flag == "1":
                parameter.grad = torch.zeros_like(parameter)
                self._note_spent([parameter])
