"""Which calls of ``scaled_dot_product_attention`` this package takes. All others stay with PyTorch's kernels."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.backends import cuda as backends
from torch.library import Library
from torch.nn.functional import pad

from lightning_det.kernels.attention.layouts import AS_INPUT, CONTIGUOUS, stock_layout
from lightning_det.kernels.attention.operators import Attention, define_operators
from lightning_det.kernels.attention.tiles import Card, card_of, is_too_wide_for_tiles, widest_head
from lightning_det.kernels.launching import has_triton
from lightning_det.kernels.registry import override

# Other subclasses, such as DTensor, have rules for PyTorch's operators only.
_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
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
    if not (_fit(query, key, value, enable_gqa) and 0 <= dropout_p < 1 and (scale is None or scale > 0)):
        return None
    if attn_mask is not None and (is_causal or not _mask_fits(attn_mask, query, key)):
        return None
    card = card_of(query.device)
    if card is None or not (_is_quicker(card, query, value, dropout_p) and _is_wanted() and has_triton(query.device)):
        return None
    layout = stock_layout(backends.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))
    # Where the unfused kernel is PyTorch's default too, the mode costs nothing, and there is a second derivative.
    if layout == CONTIGUOUS and not _is_cudnns_by_default(card, query, value):
        return None
    batch, heads, queries, width = query.shape
    spare = -int(width) % 8
    # Only the flash kernel takes rows that are not whole vectors, and it pads them as is done below.
    if (spare or value.size(3) % 8) and layout != AS_INPUT:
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
    output = Attention.apply(query, key, value, attn_mask, seeds, dropout_p, is_causal, scale, layout)
    return output[..., :width] if spare else output


def _fit(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    if query.dtype not in _DTYPES:
        return False
    for tensor in (query, key, value):
        if not _is_plain(tensor, query) or tensor.dtype != query.dtype or tensor.ndim != 4 or not tensor.numel():
            return False
    (batch, heads, _, width), (key_batch, key_heads, _, key_width) = query.shape, key.shape
    heads_fit = heads == key_heads or (grouped and heads % key_heads == 0)
    return heads_fit and key.shape[:3] == value.shape[:3] and (batch, width) == (key_batch, key_width)


def _is_quicker(card: Card, query: Tensor, value: Tensor, dropout: float) -> bool:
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
        return not dropout and heads == key_heads
    return widest <= widest_head(card, query.dtype)


def _is_cudnns_by_default(card: Card, query: Tensor, value: Tensor) -> bool:
    return card is Card.HOPPER and query.itemsize == 2 and max(query.size(3), value.size(3)) <= _WIDEST_FOR_CUDNN


def _mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    if not _is_plain(mask, query) or mask.dtype not in (torch.bool, query.dtype) or not 2 <= mask.ndim <= 4:
        return False
    scores = (*query.shape[:3], key.size(2))[-mask.ndim :]
    return all(size == full or size == 1 for size, full in zip(mask.shape, scores, strict=True))


def _is_plain(tensor: Tensor, query: Tensor) -> bool:
    dense = type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.device == query.device


def _is_wanted() -> bool:
    """A program asks for PyTorch's unfused kernel to differentiate twice, and an export must load without us."""
    fused = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled() or backends.cudnn_sdp_enabled()
    exported = torch.compiler.is_exporting() or torch._C._is_tracing()
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return fused and not exported and not transformed
