"""Which calls of ``scaled_dot_product_attention`` this package takes. All others stay with PyTorch's kernels."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda as backends
from torch.library import Library
from torch.nn.functional import pad

from lightning_det.kernels.attention.forms import OnceForEachForm
from lightning_det.kernels.attention.layouts import AS_INPUT, CONTIGUOUS, stock_layout
from lightning_det.kernels.attention.operators import STAND_INS, Attention, define_operators, is_traced
from lightning_det.kernels.attention.tiles import Card, card_of, is_too_wide_for_tiles, widest_head
from lightning_det.kernels.launching import has_triton
from lightning_det.kernels.registry import override

# Other subclasses, such as DTensor, have rules for PyTorch's operators only.
_PLAIN = (Tensor, torch.nn.Parameter, *STAND_INS)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# On Hopper, in half precision, these are served at any length.
_USUAL_WIDTHS = range(16, 129, 8)
# PyTorch's deterministic backward pass has one program for each head. That costs little where a head has few scores.
_FEW_SCORES = 256 * 256
# With more heads than these, its default for wide heads in float32 has no more programs either.
_MANY_HEADS = 100
_WIDEST_FOR_CUDNN = 256


def register(library: Library, undo: ExitStack) -> None:
    define_operators()
    # Below autocast and above autograd, where PyTorch chooses among its own kernels.
    override(library, "scaled_dot_product_attention", "AutogradCUDA", attend)
    traced_routes = torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache
    traced_routes.clear()
    undo.callback(traced_routes.clear)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    tensors = query, key, value, attn_mask
    if not (_are_plain(tensors) and _is_wanted()):
        return None
    options = dropout_p, is_causal, scale, enable_gqa
    # A traced tensor has no address, and its sizes may be symbols.
    if not (is_served.anew(*tensors, *options) if is_traced(query) else is_served(tensors, options)):
        return None
    if not has_triton(query.device):
        return None
    layout = stock_layout(backends.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))
    # Where the unfused kernel is PyTorch's default too, the mode costs nothing, and there is a second derivative.
    if layout == CONTIGUOUS and not _is_cudnns_by_default(query, value):
        return None
    batch, heads, queries, width = query.shape
    spare = -int(width) % 8
    # Only the flash kernel takes rows that are not whole vectors, and it pads them as is done below.
    if layout != AS_INPUT and (spare or value.size(3) % 8):
        return None
    if attn_mask is not None and attn_mask.ndim < 4:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    seeds = None
    if dropout_p:
        shape = batch, heads, queries + key.size(2)
        seeds = torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32, device=query.device)
    scale = int(width) ** -0.5 if scale is None else scale
    if spare:
        query, key, value = (pad(tensor, (0, spare)) for tensor in (query, key, value))
    output = Attention.apply(query, key, value, attn_mask, seeds, (dropout_p, is_causal, scale, layout))
    return output[..., :width] if spare else output


@OnceForEachForm
def is_served(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    dropout: float, causal: bool, scale: float | None, grouped: bool,
) -> bool:  # fmt: skip
    """As far as the form of the call decides it."""
    if not (_fit(query, key, value, grouped) and 0 <= dropout < 1 and (scale is None or scale > 0)):
        return False
    if mask is not None and (causal or not _mask_fits(mask, query, key)):
        return False
    card = card_of(query.device)
    return card is not None and _is_quicker(card, query, value)


def _fit(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    if query.dtype not in _DTYPES:
        return False
    for tensor in (query, key, value):
        if tensor.device != query.device or tensor.dtype != query.dtype or tensor.ndim != 4 or not tensor.numel():
            return False
    (batch, heads, _, width), (key_batch, key_heads, _, key_width) = query.shape, key.shape
    heads_fit = heads == key_heads or (grouped and heads % key_heads == 0)
    return heads_fit and key.shape[:3] == value.shape[:3] and (batch, width) == (key_batch, key_width)


def _is_quicker(card: Card, query: Tensor, value: Tensor) -> bool:
    """Than PyTorch's deterministic kernels, to judge by the shape."""
    batch, heads, queries, width = query.shape
    _, key_heads, keys, value_width = value.shape
    if card is Card.HOPPER and query.itemsize == 2 and width == value_width and int(width) in _USUAL_WIDTHS:
        return True
    if queries * keys <= _FEW_SCORES:
        return False
    widest = max(int(width), int(value_width))
    if query.dtype == torch.float32 and widest > 64 and batch * heads > _MANY_HEADS:
        return False
    if is_too_wide_for_tiles(query.dtype, width, value_width):
        return heads == key_heads
    return widest <= widest_head(card, query.dtype)


def _is_cudnns_by_default(query: Tensor, value: Tensor) -> bool:
    widest = max(query.size(3), value.size(3))
    return card_of(query.device) is Card.HOPPER and query.itemsize == 2 and widest <= _WIDEST_FOR_CUDNN


def _mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    if mask.device != query.device or mask.dtype not in (torch.bool, query.dtype) or not 2 <= mask.ndim <= 4:
        return False
    scores = (*query.shape[:3], key.size(2))[-mask.ndim :]
    return all(size == full or size == 1 for size, full in zip(mask.shape, scores, strict=True))


def _are_plain(tensors: tuple[Tensor | None, ...]) -> bool:
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_nested):
            return False
    return True


def _is_wanted() -> bool:
    """A program asks for PyTorch's unfused kernel to differentiate twice, and an export must load without us."""
    fused = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()
    exported = torch.compiler.is_exporting() or torch._C._is_tracing()
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return fused and not exported and not transformed
