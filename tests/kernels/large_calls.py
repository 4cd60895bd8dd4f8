"""Calls at the sizes of real models, on a GPU. Together they take every route of every kernel."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.kernels.faithful import Call

IMAGE, VOLUME = (16, 64, 90, 90), (4, 32, 40, 40, 40)


def fixed(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda", dtype=dtype)


def leaf(*shape, dtype=torch.float32):
    return fixed(*shape, dtype=dtype).requires_grad_()


def index(limit, *shape):
    return torch.randint(limit, shape, device="cuda")


def distinct(*shape):
    return torch.randperm(torch.Size(shape).numel(), device="cuda").view(shape).float().requires_grad_()


def on(shape, function, *args, dtype=torch.float32, channels_last=False, **kwargs):
    def make():
        x = fixed(*shape, dtype=dtype)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
        return Call(lambda x: function(x, *args, **kwargs), [x.requires_grad_()])

    return make


def sampled(shape, points, dtype=torch.float32, grids=None, **options):
    def sample(image, grid):
        return F.grid_sample(image, grid.expand(len(image), *grid.shape[1:]), **{"align_corners": False} | options)

    def make():
        # Odd multiples of 1/512 stay clear of the pixel centres of these images, where the gradient jumps.
        grid = (index(512, grids or shape[0], *points, len(points)) * 2 + 1 - 512) / 512
        return Call(sample, [leaf(*shape, dtype=dtype), grid.to(dtype).requires_grad_()])

    return make


def attention(mask=None, key_heads=8, tokens=2048, width=64, learned=False, dtype=torch.bfloat16):
    """`mask` is the shape from which it is broadcast, and its dtype."""

    def attend(query, key, value, *masks):
        return F.scaled_dot_product_attention(query, key.expand_as(query), value.expand_as(query), *masks)

    def make():
        inputs = [leaf(2, heads, tokens, width, dtype=dtype) for heads in (8, key_heads, key_heads)]
        if mask:
            *shape, mask_dtype = mask
            terms = fixed(*shape)
            inputs.append(terms > -1 if mask_dtype == torch.bool else terms.to(mask_dtype).requires_grad_(learned))
        return Call(attend, inputs)

    return make


def ctc(times, batch, labels, dtype=torch.float32):
    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(2), targets, [times] * batch, [labels] * batch)

    return lambda: Call(loss, [leaf(times, batch, 8, dtype=dtype), index(7, batch, labels) + 1])


def in_boxes(name, channels, **options):
    def make():
        function = getattr(pytest.importorskip("torchvision.ops"), name)
        corners = index(240, 1024, 2) / 4 + 1 / 8
        boxes = torch.cat([index(4, 1024, 1), corners, corners + 7 + index(3, 1024, 2) * 7], 1)
        return Call(partial(function, output_size=7, **options), [leaf(4, channels, 90, 90), boxes])

    return make


def deformed(batch):
    def make():
        convolve = pytest.importorskip("torchvision.ops").deform_conv2d
        offset = ((index(64, batch, 18, 64, 64) * 2 - 63) / 32).requires_grad_()
        inputs = [leaf(batch, 128, 64, 64), offset, leaf(128, 128, 3, 3), leaf(batch, 9, 64, 64)]
        return Call(lambda *inputs: convolve(*inputs[:3], padding=1, mask=inputs[3]), inputs)

    return make


def scattered(reduce, target, keys, terms=None, source=None):
    """Along the second dimension. The index and the source are broadcast to the shape of the terms."""

    def scatter(values, base, places):
        return base.scatter_reduce(1, places.expand(terms or keys), values.expand(terms or keys), reduce)

    def make():
        values = (1 + fixed(*(source or terms or keys)) / 64).requires_grad_()
        return Call(scatter, [values, leaf(*target), index(target[1], *keys)])

    return make


def sparse_product(layout):
    def multiply(dense, places, values):
        return torch.sparse_coo_tensor(places, values, (100_000,) * 2).coalesce().to_sparse(layout=layout) @ dense

    return lambda: Call(multiply, [leaf(100_000, 128), index(100_000, 2, 500_000), fixed(500_000)])


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def fractional(x):
    return F.fractional_max_pool2d(x, 3, 64, _random_samples=x.new_full((*x.shape[-4:-2], 2), 0.3))


CALLS = {
    "attention": attention(),
    "attention, long and wide": attention(width=128),
    "attention, width 256": attention(width=256),
    "attention, float32": attention(dtype=torch.float32),
    "attention, width 256 in float32": attention(width=256, dtype=torch.float32),
    "attention, keys shared by the heads": attention(key_heads=1, width=128),
    "attention, boolean padding": attention((2, 1, 1, 2048, torch.bool)),
    "attention, added padding": attention((2, 8, 1, 2048, torch.bfloat16)),
    "attention, a mask for all heads": attention((2048, 2048, torch.bool)),
    "attention, a learned bias": attention((1, 8, 1024, 1024, torch.bfloat16), tokens=1024, learned=True),
    "grid_sample": sampled((16, 32, 128, 128), (128, 128)),
    "grid_sample, cuDNN's": sampled((16, 32, 129, 129), (128, 128), align_corners=True),
    "grid_sample, one grid for all": sampled((64, 3, 128, 128), (256, 256), grids=1, padding_mode="border"),
    "grid_sample, one large plane": sampled((1, 1, 200, 200, 200), (100, 100, 100)),
    "grid_sample, summed along a row": lambda: Call(
        lambda *inputs: F.grid_sample(*inputs, align_corners=False).sum(3),
        sampled((64, 32, 64, 64), (128, 128))().inputs,
    ),
    "grid_sample, bicubic": sampled((8, 32, 128, 128), (128, 128), mode="bicubic"),
    "grid_sample, float16": sampled((16, 32, 128, 128), (128, 128), torch.float16),
    "grid_sample, float64": sampled((256, 16, 32, 32), (32, 32), torch.float64),
    "ctc_loss": ctc(500, 64, 100),
    "ctc_loss, 1,500 labels": ctc(3200, 2, 1500),
    "ctc_loss, 2,100 labels": ctc(4400, 1, 2100),
    "ctc_loss, 2,100 labels in float64": ctc(2600, 1, 2100, torch.float64),
    "roi_align": in_boxes("roi_align", 256, sampling_ratio=2),
    "roi_pool": in_boxes("roi_pool", 256),
    "ps_roi_align": in_boxes("ps_roi_align", 490, sampling_ratio=2),
    "ps_roi_pool": in_boxes("ps_roi_pool", 490),
    "deform_conv2d": deformed(8),
    "deform_conv2d, one image": deformed(1),
    "adaptive_avg_pool2d": on(IMAGE, F.adaptive_avg_pool2d, 64),
    "adaptive_avg_pool1d, a long axis": on((8, 64, 20_000), F.adaptive_avg_pool1d, 7000),
    "avg_pool3d": on(VOLUME, F.avg_pool3d, 3, 1, 1),
    "adaptive_max_pool2d": on(IMAGE, F.adaptive_max_pool2d, 64),
    "adaptive_max_pool2d, channels last": on(IMAGE, F.adaptive_max_pool2d, 45, channels_last=True),
    "max_pool3d": on(VOLUME, F.max_pool3d, 3, 2, 1),
    "max_pool3d, channels last": on(VOLUME, F.max_pool3d, 3, 2, 1, channels_last=True),
    "max_pool3d, disjoint": on(VOLUME, F.max_pool3d, 2),
    "fractional_max_pool2d": on(IMAGE, fractional),
    "max_unpool2d": on(IMAGE, unpooled),
    "bilinear": on(IMAGE, F.interpolate, 180, mode="bilinear"),
    "bilinear, channels last in bfloat16": on(
        IMAGE, F.interpolate, 180, mode="bilinear", dtype=torch.bfloat16, channels_last=True
    ),
    "bicubic, antialiased": on(IMAGE, F.interpolate, 45, mode="bicubic", antialias=True),
    "trilinear": on(VOLUME, F.interpolate, 60, mode="trilinear"),
    "reflection_pad2d": on(IMAGE, F.pad, (3,) * 4, "reflect"),
    "replication_pad3d, channels last": on(VOLUME, F.pad, (2,) * 6, "replicate", channels_last=True),
    "nll_loss": lambda: Call(F.nll_loss, [leaf(16, 2, 512, 512), index(2, 16, 512, 512), fixed(2).abs()]),
    "embedding_bag": lambda: Call(partial(F.embedding_bag, mode="max"), [index(9999, 30_000, 4), leaf(9999, 128)]),
    "histc": lambda: Call(lambda x: x.histc(64, -4, 4), [(index(512, 4096, 4096) * 2 - 511) / 128]),
    "topk": lambda: Call(lambda x: x.topk(8).values, [distinct(4096, 2049)]),
    "median": lambda: Call(lambda x: x.median(1), [distinct(4096, 2049)]),
    "cumprod": lambda: Call(lambda x: x.cumprod(0), [1 + fixed(10_000_000) / 1e4]),
    "logcumsumexp": lambda: Call(lambda x: x.logcumsumexp(0), [fixed(10_000_000)]),
    "scatter, few terms": scattered("sum", (1, 1000, 512), (1, 9000, 1), (1, 9000, 512)),
    "scatter, few rows": scattered("sum", (1, 100, 128), (1, 200_000, 1), (1, 200_000, 128)),
    "scatter, rows": scattered("sum", (1, 20_000, 256), (1, 100_000, 1), (1, 100_000, 256)),
    "scatter, a large target": scattered("sum", (1, 300_000, 64), (1, 1000, 1), (1, 1000, 64)),
    "scatter, an index for each element": scattered("sum", (64, 500, 64), (64, 2000, 64)),
    "scatter, a broadcast source": scattered(
        "sum", (1, 20_000, 8, 64), (1, 50_000, 1, 1), (1, 50_000, 8, 64), (1, 50_000, 8, 1)
    ),
    "scatter, mean": scattered("mean", (1, 100_000, 128), (1, 100_000, 1), (1, 100_000, 128)),
    "scatter, product": scattered("prod", (1, 20_000, 64), (1, 100_000, 1), (1, 100_000, 64)),
    "index_add, scaled": lambda: Call(
        lambda terms, base, places: base.index_add(0, places, terms, alpha=3),
        [fixed(100_000, 256), fixed(1000, 256), index(1000, 100_000)],
    ),
    "index_add, one long index": lambda: Call(
        lambda terms, base, places: base.index_add(0, places, terms),
        [leaf(5_000_000), leaf(100_000), index(100_000, 5_000_000)],
    ),
    "COO product": sparse_product(torch.sparse_coo),
    "CSR product": sparse_product(torch.sparse_csr),
}
# One index is sorted whole, as in PyTorch's deterministic mode. So that mode is the yardstick for their memory.
SORTED_WHOLE = {"index_add, one long index"}
