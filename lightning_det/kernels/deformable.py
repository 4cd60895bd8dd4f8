"""The backward pass of torchvision's ``deform_conv2d``: a sampling of the image, followed by a matrix product."""

import torch
from torch import Tensor

from lightning_det.kernels.launching import launch
from lightning_det.kernels.sampling import LINEAR, PIXELS, ZEROS

# The samples take several times the image's memory, so at most this many are held at a time.
_SAMPLES_AT_ONCE = 1 << 27


def deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor,
    stride_y: int, stride_x: int, pad_y: int, pad_x: int, dilation_y: int, dilation_x: int,
    groups: int, offset_groups: int, use_mask: bool,
) -> tuple[Tensor, ...] | None:  # fmt: skip
    if input.dtype == torch.float64 or not (grad.numel() and input.numel()):
        return None
    ys = _undeformed(weight.size(2), grad.size(2), stride_y, pad_y, dilation_y, grad.device)
    xs = _undeformed(weight.size(3), grad.size(3), stride_x, pad_x, dilation_x, grad.device)
    # By tap and then by output pixel, with the last axis first.
    regular = torch.stack(torch.broadcast_tensors(xs[None, :, None], ys[:, None, :, None]), -1)
    regular = regular.view(weight.size(2) * weight.size(3), -1, 2)
    matrices = weight.reshape(groups, len(weight) // groups, -1)

    together = max(_SAMPLES_AT_ONCE // (input.size(1) * regular.numel() // 2), 1)
    parts = []
    for start in range(0, len(input), together):
        some = slice(start, start + together)
        factors = mask[some] if use_mask else None
        parts.append(_of_images(grad[some], input[some], offset[some], factors, matrices, regular, offset_groups))
    of_input, of_offset, of_mask, of_weight = (
        torch.cat(pieces) if len(pieces) > 1 else pieces[0] for pieces in zip(*parts, strict=True)
    )
    of_weight = of_weight.sum(0) if len(parts) > 1 else of_weight
    of_mask = of_mask if use_mask else torch.zeros_like(mask)
    return of_input, of_weight.view(weight.shape), of_offset, of_mask, grad.sum((0, 2, 3))


def _undeformed(taps: int, outputs: int, stride: int, pad: int, dilation: int, device: torch.device) -> Tensor:
    """Along one axis, the pixel that each tap reads for each output when the offsets are zero."""
    count = (taps - 1) * dilation + (outputs - 1) * stride + 1
    pixels = torch.arange(-pad, count - pad, dtype=torch.float32, device=device)
    return pixels.as_strided((taps, outputs), (dilation, stride))


def _of_images(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, matrices: Tensor, regular: Tensor, groups: int
) -> tuple[Tensor, ...]:
    """The channels that share their offsets are sampled as one image."""
    (batch, channels, *sizes), (taps, pixels, _) = input.shape, regular.shape
    images = input.reshape(batch * groups, channels // groups, *sizes)
    points = (offset.reshape(-1, taps, 2, pixels).flip(2).transpose(2, 3) + regular).contiguous()
    grad = grad.reshape(batch, *matrices.shape[:2], pixels)
    of_columns = (matrices.mT @ grad).reshape(*images.shape[:2], -1).contiguous()
    factors = None if mask is None else mask.reshape(len(images), 1, -1)
    of_samples = of_columns if factors is None else of_columns * factors

    of_input, of_points, samples = input.new_empty(input.shape), torch.empty_like(points), torch.empty_like(of_columns)
    tensors = of_input, of_points, samples, of_samples, images, points
    launch("sampling_triton", input.device, *tensors, LINEAR, ZEROS, PIXELS)
    of_offset = of_points.transpose(2, 3).flip(2).reshape(offset.shape).to(offset.dtype)
    of_mask = input.new_empty(0)
    if mask is not None and factors is not None:
        of_mask = of_columns.mul_(samples).sum(1).view(mask.shape)
        samples.mul_(factors)
    # One product over all images, as in torchvision.
    by_group = grad.movedim(0, 2).flatten(2), samples.view(batch, len(matrices), -1, pixels).movedim(0, 2).flatten(2)
    of_weight = (by_group[0] @ by_group[1].mT)[None]
    return of_input, of_offset.contiguous(), of_mask, of_weight
