"""The layers whose dropout happens inside a fused kernel, out of portable dropout's reach."""

import inspect

from torch import nn

# PyTorch's function, FlashAttention's, and the table through which Hugging Face models call either.
_FUSED_ATTENTION = ("scaled_dot_product_attention", "flash_attn_", "ALL_ATTENTION_FUNCTIONS")
# Dropout after the attention, by the names that common libraries give it.
_AFTER_ATTENTION = ("resid", "proj", "out")


def uncovered_dropout(module: nn.Module) -> list[str]:
    """The names of the layers in ``module`` that draw other masks on a GPU than on the CPU, even when portable."""
    return [name or type(layer).__name__ for name, layer in module.named_modules() if _is_fused(layer)]


def _is_fused(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase):
        return layer.dropout > 0 and layer.num_layers > 1
    if isinstance(layer, nn.MultiheadAttention):
        return layer.dropout > 0
    return _calls_fused_attention(layer) and _has_attention_dropout(layer)


def _calls_fused_attention(layer: nn.Module) -> bool:
    config = vars(layer).get("config")
    if getattr(config, "_attn_implementation", None) == "eager" or vars(layer).get("fused_attn") is False:
        return False
    classes = (cls for cls in type(layer).__mro__ if cls not in nn.Module.__mro__)
    methods = (inspect.unwrap(value) for cls in classes for value in vars(cls).values() if inspect.isfunction(value))
    return any(
        name.startswith(_FUSED_ATTENTION)
        for method in methods
        if inspect.isfunction(method)
        for name in method.__code__.co_names
    )


def _has_attention_dropout(layer: nn.Module) -> bool:
    rates = {name: value for name, value in vars(layer).items() if "drop" in name or name == "p"}
    rates |= {name: child.p for name, child in layer.named_children() if isinstance(child, nn.Dropout)}
    inside = (rate for name, rate in rates.items() if not name.startswith(_AFTER_ATTENTION))
    return any(isinstance(rate, float) and rate > 0 for rate in inside)
