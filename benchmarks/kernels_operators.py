"""A typical call of each replaced operator, forward and backward, for ``benchmarks.kernels``."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

Workload = Callable[[], object]

SIGNAL, IMAGE, VOLUME = (32, 256, 2000), (16, 128, 90, 90), (4, 32, 45, 45, 45)


def values(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda")


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device="cuda")


def with_backward(function: Callable[..., Tensor], *inputs: Tensor) -> Workload:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def _on(shape: tuple[int, ...], function: Callable[..., Tensor], *args: object, **kwargs: object) -> Workload:
    return with_backward(lambda x: function(x, *args, **kwargs), values(*shape))


def pooling() -> Iterator[tuple[str, Workload]]:
    yield "adaptive_avg_pool1d", _on(SIGNAL, F.adaptive_avg_pool1d, 300)
    yield "adaptive_avg_pool2d", _on(IMAGE, F.adaptive_avg_pool2d, 7)
    yield "adaptive_avg_pool3d", _on(VOLUME, F.adaptive_avg_pool3d, 7)
    yield "avg_pool3d", _on(VOLUME, F.avg_pool3d, 3, 2, 1)
    yield "adaptive_max_pool2d", _on(IMAGE, F.adaptive_max_pool2d, 7)
    yield "adaptive_max_pool3d", _on(VOLUME, F.adaptive_max_pool3d, 7)
    yield "max_pool3d, overlapping", _on(VOLUME, F.max_pool3d, 3, 2, 1)
    yield "max_pool3d, disjoint", _on(VOLUME, F.max_pool3d, 2)
    yield "fractional_max_pool2d", _on(IMAGE, F.fractional_max_pool2d, 3, 60)
    yield "fractional_max_pool3d", _on(VOLUME, F.fractional_max_pool3d, 3, 30)
    pooled, places = F.max_pool2d(values(*IMAGE), 2, return_indices=True)
    yield "max_unpool2d", with_backward(partial(F.max_unpool2d, indices=places, kernel_size=2), pooled)
    pooled, places = F.max_pool3d(values(*VOLUME), 2, return_indices=True)
    unpool = partial(F.max_unpool3d, indices=places, kernel_size=2, output_size=VOLUME)
    yield "max_unpool3d", with_backward(unpool, pooled)


def resampling() -> Iterator[tuple[str, Workload]]:
    for mode, shape in [("linear", SIGNAL), ("bilinear", IMAGE), ("bicubic", IMAGE), ("trilinear", VOLUME)]:
        yield f"interpolate, {mode}", _on(shape, F.interpolate, scale_factor=2, mode=mode)
    for mode in ("bilinear", "bicubic"):
        yield f"interpolate, {mode} antialiased", _on(IMAGE, F.interpolate, 40, mode=mode, antialias=True)
    for name, mode in [("reflection", "reflect"), ("replication", "replicate")]:
        for spatial, shape in enumerate([SIGNAL, IMAGE, VOLUME], 1):
            yield f"{name}_pad{spatial}d", _on(shape, F.pad, (3, 3) * spatial, mode)
    for title, shape, align_corners in [("2-D", IMAGE, False), ("cuDNN's", IMAGE, True), ("3-D", VOLUME, False)]:
        spatial, sample = len(shape) - 2, partial(F.grid_sample, align_corners=align_corners)
        identity = torch.eye(spatial, spatial + 1, device="cuda").expand(shape[0], -1, -1)
        grid = F.affine_grid(identity + values(*identity.shape) / 10, list(shape), align_corners)
        yield f"grid_sample, {title}", with_backward(sample, values(*shape), grid)


def losses() -> Iterator[tuple[str, Workload]]:
    yield "cross_entropy, per pixel", _on((16, 21, 256, 256), F.cross_entropy, indices(21, 16, 256, 256))
    yield "ctc_loss", _on((400, 32, 32), F.ctc_loss, indices(31, 32, 80) + 1, [400] * 32, [80] * 32)


def indexed() -> Iterator[tuple[str, Workload]]:
    index, source, target = indices(100_000, 1_000_000), values(1_000_000, 64), values(100_000, 64)
    spread, scattered = index[:, None].expand_as(source), indices(100_000, 200_000, 64)
    yield "scatter_add", lambda: target.scatter_add(0, spread, source)
    yield "index_add", lambda: target.index_add(0, index, source)
    yield "index_select", with_backward(lambda x: x.index_select(0, index), target)
    yield "gather, an index an element", with_backward(lambda x: x.gather(0, scattered), target)
    positions = torch.arange(512, device="cuda")
    relative = ((positions[:, None] - positions) // 2 + 256).expand(96, -1, -1)
    yield "gather, by relative position", _on(relative.shape, torch.gather, 2, relative)
    yield "topk, 8 of 64", with_backward(lambda x: x.topk(8).values, target)
    yield "scatter_reduce, mean", lambda: target.scatter_reduce(0, spread, source, "mean")
    yield "scatter_reduce, prod", lambda: target.scatter_reduce(0, spread, source, "prod")
    yield "index_reduce, mean", lambda: target.index_reduce(0, index, source, "mean")
    weights, bins = values(1_000_000), indices(1000, 1_000_000)
    yield "put, accumulating", lambda: target.put(index, weights, accumulate=True)
    yield "bincount with weights", lambda: bins.bincount(weights)
    bags = indices(100_000, 16_384, 20)
    yield "embedding_bag, max", with_backward(lambda table: F.embedding_bag(bags, table, mode="max"), target)


def sparse() -> Iterator[tuple[str, Workload]]:
    coo = torch.sparse_coo_tensor(indices(100_000, 2, 1_000_000), values(1_000_000), (100_000, 100_000)).coalesce()
    csr, dense, vector = coo.to_sparse_csr(), values(100_000, 64), values(100_000)
    yield "sparse mm, COO", with_backward(partial(torch.sparse.mm, coo), dense)
    yield "sparse mm, CSR", with_backward(partial(torch.sparse.mm, csr), dense)
    yield "sparse addmm, CSR", lambda: torch.addmm(dense, csr, dense)
    yield "sparse addmv, CSR", lambda: torch.addmv(vector, csr, vector)


def statistics() -> Iterator[tuple[str, Workload]]:
    vector = values(1 << 24)
    yield "histc", lambda: vector.histc(100, -3, 3)
    yield "median along a dimension", lambda: vector.view(4096, -1).median(1)
    yield "nanmedian along a dimension", lambda: vector.view(4096, -1).nanmedian(1)
    yield "cumprod", lambda: vector.cumprod(0)
    yield "logcumsumexp", lambda: vector.logcumsumexp(0)


def vision() -> Iterator[tuple[str, Workload]]:
    from torchvision import ops

    image = values(2, 32, 48, 48)
    yield "deform_conv2d", with_backward(ops.deform_conv2d, image, values(2, 18, 46, 46), values(32, 32, 3, 3))
    corners = torch.rand(2, 128, 2, device="cuda") * 24
    boxes = list(torch.cat([corners, corners + 20], 2))
    for name in ("roi_align", "roi_pool", "ps_roi_pool", "ps_roi_align"):
        yield name, _on(image.shape, getattr(ops, name), boxes, 4)
    corners = torch.rand(2, 4, 512, 2, device="cuda")
    boxes = list(torch.cat([corners[0] * 170, corners[0] * 170 + 10 + corners[1] * 20], 2))
    yield "roi_align, 2,048 boxes", _on((4, 256, 200, 200), ops.roi_align, boxes, 7, sampling_ratio=2)
