"""The backward passes of torchvision's operators over regions of interest."""

import torch
from torch import Tensor

from lightning_det.kernels.launching import launch

# How a bin reads the image: at sampled points, with or without the half-pixel shift, or as an average of whole pixels.
SAMPLED, SAMPLED_ALIGNED, AVERAGED = range(3)


def roi_align_backward(
    grad: Tensor, rois: Tensor, scale: float, rows: int, columns: int,
    batch: int, channels: int, height: int, width: int, samples: int, aligned: bool,
) -> Tensor:  # fmt: skip
    reading = SAMPLED_ALIGNED if aligned else SAMPLED
    return _gathered(grad, rois, (batch, channels, height, width), scale, samples, reading, False)


def ps_roi_align_backward(
    grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, rows: int, columns: int, samples: int, *shape: int
) -> Tensor:
    return _gathered(grad, rois, shape, scale, samples, SAMPLED_ALIGNED, True)


def ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    return _gathered(grad, rois, shape, scale, 0, AVERAGED, True)


def roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    _, channels, height, width = shape
    result = grad.new_zeros(shape)
    if grad.numel() and result.numel():
        planes = rois[:, :1].long() * channels + torch.arange(channels, device=grad.device)
        # An empty bin's maximum is at -1.
        places = argmax.clamp(min=0) + planes[:, :, None, None] * (height * width)
        result.view(-1).index_add_(0, places.flatten(), grad.where(argmax >= 0, 0).flatten())
    return result


def _gathered(grad: Tensor, rois: Tensor, shape: tuple[int, ...], *options: float) -> Tensor:
    result = grad.new_empty(shape)
    if not (grad.numel() and result.numel()):
        return result.zero_()
    launch("regions_triton", grad.device, result, grad.permute(0, 2, 3, 1).contiguous(), rois.contiguous(), *options)
    return result
