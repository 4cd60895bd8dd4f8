"""The table of replacements, and their registration at PyTorch's dispatcher.

A replacement takes its operator's arguments. It returns None to hand the call to PyTorch's kernel, because that one is
deterministic and faster there, or because the arguments are malformed and PyTorch's error is the one to raise.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.library import Library

from lightning_det.kernels import overloads
from lightning_det.kernels.refusals import add_way_forward

Function = TypeVar("Function", bound=Callable[..., Any])


class Replacement(NamedTuple):
    operator: str
    # What precedes the device in the dispatch key: "", "Sparse", "SparseCsr" or "Quantized".
    layout: str
    function: Callable[..., Any]
    refused_on_cpu: bool


REPLACEMENTS: list[Replacement] = []


def replaces(*operators: str, layout: str = "", refused_on_cpu: bool = False) -> Callable[[Function], Function]:
    """Enter a function for aten operators. It computes a new result, which ``out=`` overloads copy."""

    def enter(function: Function) -> Function:
        REPLACEMENTS.extend(Replacement(name, layout, function, refused_on_cpu) for name in operators)
        return function

    return enter


def updates(in_place: str, *copying: str, refused_on_cpu: bool = False) -> Callable[[Function], Function]:
    """Enter a function for an in-place operator and for its overloads that work on a copy.

    The function returns the update as a callable of the tensor to change, so no copy is made for a call it declines.
    """

    def enter(plan: Function) -> Function:
        replaces(in_place, refused_on_cpu=refused_on_cpu)(partial(overloads.update_in_place, plan))
        replaces(*copying, refused_on_cpu=refused_on_cpu)(partial(overloads.update_copy, plan))
        return plan

    return enter


def register(library: Library, device: str = "CUDA") -> None:
    """Put the replacements in front of the kernels of ``device``, for as long as ``library`` lives."""
    for operator, layout, function, refused_on_cpu in REPLACEMENTS:
        for key in {layout + device, layout + "CPU"} if refused_on_cpu else {layout + device}:
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key):
                override(library, operator, key, overloads.serving(operator, function))


def override(library: Library, operator: str, key: str, function: Callable[..., Any]) -> None:
    # A composite operator has one kernel for every key.
    stock = torch.library.get_kernel(f"aten::{operator}", "CPU" if key.startswith(("Composite", "Autograd")) else key)
    with _quietly():
        library.impl(operator, kernel(function, stock.call_boxed), key, with_keyset=True, allow_override=True)


def kernel(function: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def run(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if torch.are_deterministic_algorithms_enabled():
            # Autocast has already chosen the operator's dtypes, and must not reach the operators it is made of.
            with torch._C._DisableAutocast():
                result = function(*args, **kwargs)
            if result is not None:
                return result
        try:
            return stock(keys, *args, **kwargs)
        except RuntimeError as error:
            add_way_forward(error, kernels=True)
            raise

    # Where a compiled function falls back to eager calls, Dynamo would go on to trace this Python kernel.
    return torch._disable_dynamo(run)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


@replaces("resize_", layout="Quantized", refused_on_cpu=True)
def _still_refused(self: Tensor, *args: Any, **kwargs: Any) -> None:
    """Entered only so that PyTorch's refusal gains the way forward."""
