"""How attention's tensors lie in memory: results as PyTorch's do, and inputs as the copy engine can read them."""

import torch
from torch import Tensor
from torch.backends import cuda as backends

from lightning_det.kernels.attention.tiles import MOST_KEYS

# The results of PyTorch's flash kernel, of its memory-efficient one, and of the unfused one.
AS_INPUT, TOKENS_BEFORE_HEADS, CONTIGUOUS = range(3)


def stock_layout(call: backends.SDPAParams) -> int:
    """That of the kernel which PyTorch would choose. Models rely on it where they take a view of the output."""
    if backends.can_use_flash_attention(call):
        return AS_INPUT
    return TOKENS_BEFORE_HEADS if backends.can_use_efficient_attention(call) else CONTIGUOUS


def empty_as(tensor: Tensor, layout: int) -> Tensor:
    """A result of the shape of ``tensor``, such as its gradient."""
    if layout == CONTIGUOUS:
        return tensor.new_empty(tensor.shape)
    # The order of broadcast axes is open, and so is that of axes which overlap the last.
    _, head, row, _ = tensor.stride()
    if layout == AS_INPUT and head > 1 and row > 1:
        result = torch.empty_like(tensor)
        if result.stride(3) == 1:
            return result
    _, heads, tokens, width = tensor.shape
    return tensor.new_empty_strided(tensor.shape, (tokens * heads * width, width, heads * width, 1))


def empty_output(query: Tensor, value: Tensor, layout: int) -> Tensor:
    """It has the query's rows and the value's width. The flash kernel takes only calls in which both widths agree."""
    width = value.size(3)
    if width == query.size(3):
        return empty_as(query, layout)
    return empty_as(query[..., :1].expand(-1, -1, -1, width), layout)


def unexpanded(tensor: Tensor) -> Tensor:
    """With length 1 along each axis in which it is only repeated."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else _aligned_copy(unexpanded(tensor), tensor.size(3)).expand(tensor.shape)


def readable(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """The copy engine repeats a row, but not a column. So a mask that is the same for all keys is one tile wide."""
    if mask is None:
        return None
    mask = unexpanded(mask)
    if mask.dtype == torch.bool:
        return mask
    if mask.size(3) < key.size(2):
        mask = _aligned_copy(mask, MOST_KEYS)
    elif not _is_aligned(mask):
        mask = _aligned_copy(mask, mask.size(3))
    return mask.expand(-1, -1, query.size(2), -1)


def whole_vectors(elements: int) -> int:
    return (elements + 7) // 8 * 8


def _aligned_copy(tensor: Tensor, columns: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:3], whole_vectors(columns)))[..., :columns].copy_(tensor)


def _is_aligned(tensor: Tensor) -> bool:
    """The copy engine reads rows that start at multiples of 16 bytes."""
    batch, head, row, column = tensor.stride()
    return column == 1 and not ((batch | head | row) % 8 or tensor.data_ptr() % 16)
