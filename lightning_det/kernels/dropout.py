"""Portable dropout: the operators behind ``nn.Dropout*`` and their functional forms, with masks from ``masks.py``."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import Library
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lightning_det.kernels.masks import define_operator, draw_mask
from lightning_det.kernels.registry import override

# What SELU tends to for very negative inputs, and where alpha dropout puts the units that it drops.
_SATURATION = -1.7580993408473766
_CACHE_TAG = "lightning_det.portable_dropout"


class _Variant(NamedTuple):
    whole_channels: bool
    alpha: bool


_VARIANTS = {
    "dropout": _Variant(whole_channels=False, alpha=False),
    "feature_dropout": _Variant(whole_channels=True, alpha=False),
    "alpha_dropout": _Variant(whole_channels=False, alpha=True),
    "feature_alpha_dropout": _Variant(whole_channels=True, alpha=True),
}


def register(library: Library, undo: ExitStack) -> None:
    define_operator()
    # Above autograd and for every device, since PyTorch parts ways by device inside these operators.
    for name, variant in _VARIANTS.items():
        override(library, name, "CompositeImplicitAutograd", partial(_drop, variant, False))
        override(library, f"{name}_", "CompositeImplicitAutograd", partial(_drop, variant, True))
    _reach_compiler(undo)


def _drop(variant: _Variant, in_place: bool, input: Tensor, p: float, train: bool) -> Tensor | None:
    # PyTorch draws nothing when p is 0 or 1, and names the fault in a bad p or too few dimensions.
    if not (train and 0 < p < 1 and _is_plain(input) and input.numel()) or (variant.whole_channels and input.ndim < 2):
        return None
    shape = [*input.shape[:2], *[1] * (input.ndim - 2)] if variant.whole_channels else input.shape
    keep = draw_mask(shape, p, input.device)
    # Multiplying, as PyTorch does, lets a dropped NaN show.
    kept = input.mul_(keep) if in_place else input * keep
    if not variant.alpha:
        return kept.mul_(1 / (1 - p))
    scale = ((_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
    shift = input.new_full((), -p * _SATURATION * scale).where(keep, (1 - p) * _SATURATION * scale)
    return kept.mul_(scale).add_(shift)


def _is_plain(input: Tensor) -> bool:
    dense = input.layout == torch.strided and not input.is_nested and not is_traceable_wrapper_subclass(input)
    return dense and not input.is_meta and (input.is_floating_point() or input.is_complex())


def _reach_compiler(undo: ExitStack) -> None:
    """While it traces, ``torch.compile`` takes ``dropout`` from a table of Python kernels, not from the dispatcher."""
    operator = torch.ops.aten.dropout.default
    stock = dict(operator.py_kernels)

    def traced(fallback: Callable[..., Any], input: Tensor, p: float, train: bool) -> Tensor:
        active = torch.are_deterministic_algorithms_enabled()
        result = _drop(_VARIANTS["dropout"], False, input, p, train) if active else None
        return fallback(input, p, train) if result is None else result

    operator.py_kernels.update({key: partial(traced, fallback) for key, fallback in stock.items()})
    operator._dispatch_cache.clear()
    undo.callback(operator._dispatch_cache.clear)
    undo.callback(operator.py_kernels.update, stock)

    # The compiler's caches on disk cannot see any of this.
    config = torch.compiler.config
    undo.callback(lambda: setattr(config, "cache_key_tag", config.cache_key_tag.replace(_CACHE_TAG, "")))
    config.cache_key_tag += _CACHE_TAG
