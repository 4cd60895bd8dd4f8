"""The in-place, copying and ``out=`` forms of an operator, all from one function."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Update = Callable[[Tensor], object]
Plan = Callable[..., Update | None]

_OVERLAPS_ITSELF = 1
_share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def update_in_place(plan: Plan, target: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if torch._debug_has_internal_overlap(target) == _OVERLAPS_ITSELF:
        return None
    shared = [arg for arg in args if isinstance(arg, Tensor) and _share_storage(arg, target)]
    if shared and any(_surely_overlap(arg, target) for arg in shared):
        return None
    if (update := plan(target, *args, **kwargs)) is None:
        return None
    if shared:
        # Strided views of one buffer may still overlap, and reads must not race with writes.
        changed = target.clone()
        update(changed)
        return target.copy_(changed)
    update(target)
    return target


def update_copy(plan: Plan, original: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if (update := plan(original, *args, **kwargs)) is None:
        return None
    target = original.clone(memory_format=torch.contiguous_format)
    update(target)
    return target


def serving(operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` itself or, if the operator has ``out=`` arguments, a function that fills them with its results."""
    name, _, overload = operator.partition(".")
    outputs = [
        argument.name for argument in torch._C._get_schema(f"aten::{name}", overload).arguments if argument.is_out
    ]

    def fill(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(output) for output in outputs]
        if any(target.layout != torch.strided for target in targets) or (result := function(*args, **kwargs)) is None:
            return None
        if isinstance(result, Tensor):
            return _write(name, targets[0], result)
        return tuple(_write(name, target, value) for target, value in zip(targets, result, strict=True))

    return fill if outputs else function


def _write(name: str, target: Tensor, value: Tensor) -> Tensor:
    if (target.dtype, target.device) != (value.dtype, value.device):
        raise RuntimeError(
            f"{name}: expected an out tensor of {value.dtype} on {value.device}, but got one of {target.dtype} on "
            f"{target.device}. Pass a matching tensor, or convert the result afterwards."
        )
    if target.shape != value.shape:
        if target.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(target.shape)}, where "
                f"{name} needs {list(value.shape)}. Call resize_(0) on it first.",
                stacklevel=4,
            )
        target.resize_(value.shape)
    return target.copy_(value)


def _surely_overlap(first: Tensor, second: Tensor) -> bool:
    if not (first.is_contiguous() and second.is_contiguous()):
        return False
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)
