"""Calls of every replaced operator, over their options, on any device, dtype and memory layout."""

from itertools import product

import torch
from torch.nn import functional as F


class Source:
    """Gives the same numbers whatever the device, dtype and layout: multiples of 1/32, which bfloat16 holds exactly."""

    def __init__(self, device="cpu", dtype=torch.float64, layout="contiguous"):
        self.device, self.dtype, self.layout = device, dtype, layout
        self.generator = torch.Generator().manual_seed(1)
        self.leaves = []

    def constant(self, *shape):
        values = torch.randint(-64, 65, shape, generator=self.generator)
        if self.dtype.is_complex:
            values = torch.complex(values / 32, torch.randint(-64, 65, shape, generator=self.generator) / 32)
        elif self.dtype.is_floating_point:
            values = values / 32
        elif self.dtype == torch.bool:
            values = values > 32
        return self.arrange(values.to(self.device, self.dtype))

    def leaf(self, *shape):
        return self.track(self.constant(*shape))

    def track(self, tensor):
        if self.dtype.is_floating_point or self.dtype.is_complex:
            self.leaves.append(tensor.requires_grad_())
        return tensor

    def index(self, limit, *shape):
        return self.arrange(torch.randint(limit, shape, generator=self.generator).to(self.device))

    def arrange(self, tensor):
        if self.layout == "channels_last" and tensor.ndim > 2:
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if self.layout == "strided":
            return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]
        return tensor


def evaluate(case, source):
    """The output, and the gradient of each leaf."""
    output = case(source)
    grads = torch.autograd.grad(output, source.leaves, source.constant(*output.shape)) if output.requires_grad else ()
    return [tensor.detach().cpu() for tensor in (output, *grads)]


def on(function, shape, *args, **kwargs):
    return lambda s: function(s.leaf(*shape), *args, **kwargs)


def adaptive(kind):
    for spatial, sizes in [(1, [5, 17]), (2, [(5, 3), (4, 5), (11, 1)]), (3, [(3, 5, 2), (2, 4, 5), (7, 3, 13)])]:
        function, shape = getattr(F, f"adaptive_{kind}_pool{spatial}d"), (4, 8, 10)[-spatial:]
        yield from (on(function, (2, 3, *shape), size) for size in sizes)
        yield from (on(function, (*batch, 3, *shape), sizes[0]) for batch in [(), (0,)])


def avg_pool3d():
    for ceil, padded, divisor in product([False, True], [False, True], [None, 5]):
        yield on(F.avg_pool3d, (2, 2, 6, 7, 8), (3, 2, 4), (2, 1, 3), (1, 0, 2), ceil, padded, divisor)
    yield from (on(F.avg_pool3d, shape, 2) for shape in [(2, 5, 5, 5), (0, 2, 4, 4, 4)])
    yield on(F.avg_pool3d, (1, 2, 7, 7, 7), (2,), (3,))


def max_pool3d():
    for window in [(2,), (3, 1), (3, 2, 1), (2, 2, 0, 2), (2, 3, 1, 2), ((2, 3, 2), (2, 1, 3), 0, 1, True)]:
        yield on(F.max_pool3d, (2, 2, 6, 7, 8), *window)
    yield on(F.max_pool3d, (0, 2, 4, 4, 4), 3, 1)
    # The CPU's forward kernel refuses an unbatched volume that looks like a channels-last image.
    yield lambda s: F.max_pool3d(s.leaf(2, 5, 5, 5).contiguous(), 3, 1)


def fractional_max_pool():
    def pool(function, spatial, batch):
        def case(s):
            samples = (s.index(2, batch, 2, spatial).to(s.dtype) / 2).contiguous()
            return function(s.leaf(batch, 2, *[11] * spatial), 3, 5, _random_samples=samples)

        return case

    for batch in (2, 0):
        yield from (pool(F.fractional_max_pool2d, 2, batch), pool(F.fractional_max_pool3d, 3, batch))


def max_unpool():
    for spatial, batch, window in product([1, 2, 3], [(2,), (), (0,)], [(2, 2), (3, 2)]):
        pool, unpool = getattr(F, f"max_pool{spatial}d"), getattr(F, f"max_unpool{spatial}d")

        def case(s, pool=pool, unpool=unpool, batch=batch, size=[7] * spatial, window=window):
            values, indices = pool(s.constant(*batch, 2, *size).contiguous(), *window, return_indices=True)
            return unpool(s.track(s.arrange(values)), indices, *window, output_size=size)

        yield case


def resize(mode, spatial, **options):
    shape = (5, 7, 9)[-spatial:]
    for corners in (False, True):
        for target in [{"size": 13}, {"size": 3}, {"size": 1}, {"size": shape}, {"scale_factor": 1.7}]:
            yield on(F.interpolate, (2, 3, *shape), mode=mode, align_corners=corners, **target, **options)
        yield on(F.interpolate, (2, 3, *[1] * spatial), 4, mode=mode, align_corners=corners, **options)
    yield on(F.interpolate, (2, 3, *shape), scale_factor=(1.5, 2.3, 0.6)[-spatial:], mode=mode, **options)
    if not options:  # PyTorch's antialiased forward pass fails on an empty CUDA batch.
        yield on(F.interpolate, (0, 3, *shape), 6, mode=mode)


def pad(mode):
    for padding in [(3, 6), (-2, 3), (6, 6, 5, 0), (1, -1, -1, 4), (2, 1, 0, 3, 4, 4)]:
        for batch in [(2,), (), (0,)]:
            yield on(F.pad, (*batch, 3, *(5, 6, 7)[-len(padding) // 2 :]), padding, mode)


def grid_sample(spatial):
    modes = ["bilinear", "nearest", "bicubic"][: 5 - spatial]
    shapes = [(2, 3, *(4, 5, 6)[-spatial:]), (1, 2, *(1, 1, 3)[-spatial:])]
    for mode, padding, corners, shape in product(modes, ["zeros", "border", "reflection"], [False, True], shapes):

        def case(s, shape=shape, options=(mode, padding, corners)):
            # Odd multiples of 1/64 stay clear of the pixel centres, where the gradient jumps.
            grid = s.track(s.constant(shape[0], *[4] * spatial, spatial).clamp(max=1.9375) + 1 / 64)
            return F.grid_sample(s.leaf(*shape), grid, *options)

        yield case
    image, points = (3, *[4] * spatial), (*[3] * spatial, spatial)
    yield lambda s: F.grid_sample(s.leaf(0, *image), s.leaf(0, *points), align_corners=False)
    yield lambda s: F.grid_sample(s.leaf(2, *image), s.constant(2, *points), align_corners=False)
    yield lambda s: F.grid_sample(s.leaf(2, *image), s.leaf(2, *points) + 5, align_corners=False)
    yield lambda s: F.grid_sample(s.constant(2, *image), s.leaf(2, *points), align_corners=False)


def nll_loss():
    for reduction, weighted, ignored, shape in product(["mean", "sum"], [0, 1], [-100, 2], [(5, 6), (5,), (2, 3, 4)]):

        def case(s, reduction=reduction, weighted=weighted, ignored=ignored, shape=shape):
            weight = s.constant(4).abs() + 1 if weighted else None
            target = s.index(5, 3, *shape)
            target = target.where(target < 4, ignored)
            return F.nll_loss(
                s.leaf(3, 4, *shape).contiguous(), target, weight, ignore_index=ignored, reduction=reduction
            )

        yield case
    for reduction in ("mean", "sum"):
        yield lambda s, r=reduction: F.nll_loss(s.constant(0, 4, 2, 2), s.index(4, 0, 2, 2), reduction=r)
        yield lambda s, r=reduction: F.nll_loss(
            s.constant(2, 4, 2, 2), s.index(1, 2, 2, 2), ignore_index=0, reduction=r
        )


def embedding_bag():
    for padding, last in product([None, 0, 3], [False, True]):

        def case(s, padding=padding, last=last):
            offsets = torch.tensor([0, 3, 3, 10, 11, 40][: 5 + last], device=s.device)
            options = {"mode": "max", "padding_idx": padding, "include_last_offset": last}
            return F.embedding_bag(s.index(6, 40), s.leaf(6, 5), offsets, **options)

        yield case
    yield lambda s: F.embedding_bag(s.index(6, 400, 2).int(), s.leaf(6, 5), mode="max")


# The target's shape, the dimension, the index's shape, what that is expanded to, and the source's shape.
SCATTERS = [
    ((5,), 0, (700,), (700,), (700,)),
    ((300,), 0, (700,), (700,), (700,)),
    ((3, 4), 0, (900, 1), (900, 4), (900, 4)),
    ((4, 5), -1, (4, 30), (4, 30), (4, 30)),
    ((4, 50), 1, (1, 30), (4, 30), (4, 30)),
    ((2, 5, 4), 1, (2, 20, 1), (2, 20, 4), (2, 20, 4)),
    ((3, 4, 5), 2, (3, 1, 20), (3, 4, 20), (3, 4, 20)),
    ((2, 2), 0, (1, 1), (9, 2), (9, 2)),
    ((), 0, (), (), ()),
    ((3, 4), 0, (0, 4), (0, 4), (0, 4)),
    ((3, 0), 0, (5, 0), (5, 0), (5, 0)),
]


def scatter(reduce):
    for (shape, dim, keys, spread, terms), include_self in product(SCATTERS, [True, False]):

        def case(s, shape=shape, dim=dim, keys=keys, spread=spread, terms=terms, include_self=include_self):
            target, index = s.leaf(*shape), s.index(shape[dim] if shape else 1, *keys).expand(spread)
            source = s.constant(*terms)
            if reduce == "prod" and s.dtype.is_floating_point:
                source = (source > 1.8) * 0.125 + (source < -1.8) * -0.125 + 1
            source = s.track(source.to(s.dtype))
            if reduce == "sum" and include_self:
                return target.scatter_add(dim, index, source)
            # PyTorch has no complex derivative of scatter_reduce.
            with torch.set_grad_enabled(not s.dtype.is_complex):
                return target.scatter_reduce(dim, index, source, reduce, include_self=include_self)

        yield case
    yield lambda s: s.constant(4, 6, 5).scatter_reduce(1, s.index(6, 3, 9, 2).int(), s.constant(5, 10, 4), reduce)


def scatter_with_reduce():
    for reduce in ("add", "multiply"):
        yield lambda s, r=reduce: s.constant(9, 4).scatter(0, s.index(9, 12, 4), s.constant(12, 4), reduce=r)


def index_add():
    yield lambda s: s.leaf(5).index_add(0, s.index(5, 700), s.leaf(700))
    yield lambda s: s.leaf(3, 5, 4).index_add(-2, s.index(5, 30).int(), s.leaf(3, 30, 4))
    yield lambda s: s.leaf(3, 5).index_add(1, s.index(5, 30), s.leaf(3, 30), alpha=True if s.dtype == torch.bool else 2)
    yield lambda s: s.leaf(3, 5).index_add(0, s.index(3), s.leaf(1, 5))
    yield lambda s: s.leaf(3, 5).index_add(0, s.index(3, 0), s.leaf(0, 5))
    yield lambda s: s.leaf(3, 2).index_add(0, s.index(3, 40), s.leaf(1, 2).expand(40, 2))
    yield lambda s: s.leaf().index_add(0, s.index(1, 1), s.leaf())


def index_reduce():
    for reduce, include_self, count in product(["prod", "mean", "amax", "amin"], [True, False], [8, 0]):
        yield lambda s, r=reduce, i=include_self, n=count: s.leaf(2, 6, 3).index_reduce(
            1, s.index(6, n), s.leaf(2, n, 3), r, include_self=i
        )


def reads():
    yield lambda s: s.leaf(4, 6).gather(0, s.index(4, 50, 5))
    yield lambda s: s.leaf(2, 4, 6).index_select(1, s.index(4, 50))
    yield lambda s: s.leaf(4, 6).take(s.index(48, 5, 20) - 24)


def put():
    yield lambda s: s.leaf(3, 4).put(s.index(24, 10, 9) - 12, s.leaf(90), accumulate=True)
    yield lambda s: s.leaf(3, 4).put(torch.tensor([7, -1, 2], device=s.device), s.leaf(3))
    yield lambda s: s.constant(3, 4).t().put_(s.index(12, 30), s.constant(30), accumulate=True)
    yield lambda s: s.constant(0).put(s.index(1, 0), s.constant(0))


def counting():
    for options in [(16, -2, 2), (7, -1, 0.75), (4,), (1, 0, 1)]:
        yield lambda s, o=options: s.constant(10, 20).histc(*o)
    yield lambda s: s.constant(0).histc(3)
    yield lambda s: s.constant(1).expand(5).histc(3)
    yield lambda s: (s.constant(100) / s.index(2, 100)).histc(8, -2, 2)
    for length in (0, 12):
        yield lambda s, n=length: s.index(7, 900).bincount(s.constant(900), n).to(s.dtype)
    yield lambda s: s.index(7, 90).to(torch.uint8).bincount(s.constant(90)).to(s.dtype)


def median():
    shapes = [((5, 40), 1), ((7, 3), -2), ((), 0), ((0, 3), 1), ((1,), 0), ((2, 5000), 1)]
    for function, (shape, dim), keep, part in product([torch.median, torch.nanmedian], shapes, [False, True], [0, 1]):
        yield lambda s, f=function, a=(dim, keep), shape=shape, part=part: f(s.leaf(*shape), *a)[part]
    for function, part in product([torch.median, torch.nanmedian], [0, 1]):

        def with_nans(s, function=function, part=part):
            values = s.constant(6, 9)
            if s.dtype.is_floating_point:
                values[1, 4:6], values[2], values[3, 0] = torch.nan, torch.nan, -torch.nan
            median, indices = function(values, 1)
            # PyTorch leaves open which index a row of nothing but NaNs gives.
            return values.gather(1, indices[:, None]) if part else median

        yield with_nans


def scans():
    for shape, dim in [((513,), 0), ((1, 3000, 1), 1)]:
        yield lambda s, shape=shape, dim=dim: s.track(s.constant(*shape).sgn() / 128 + 1).cumprod(dim)
        # The gradient is PyTorch's formula over this operator, and too rough to compare in half precision.
        yield lambda s, shape=shape, dim=dim: s.constant(*shape).logcumsumexp(dim)
    yield lambda s: (s.constant(600).sgn() / 128 + 1).cumprod_(0)


def sparse_products():
    def matrix(s, layout, entries=900):
        coo = torch.sparse_coo_tensor(s.index(3, 2, entries) * 2, s.constant(entries), (5, 6), check_invariants=True)
        return coo if layout is None else coo.coalesce().to_sparse(layout=layout)

    for layout in (None, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        yield lambda s, f=layout: matrix(s, f, 900 if f is None else 7) @ s.leaf(6, 4)
        yield lambda s, f=layout: s.leaf(4, 5) @ matrix(s, f, 7)
        yield lambda s, f=layout: torch.sparse.mm(matrix(s, f, 0), s.leaf(6, 4))
        yield lambda s, f=layout: torch.addmm(s.leaf(5, 4), matrix(s, f, 7), s.leaf(6, 4), beta=0.5, alpha=2)
        yield lambda s, f=layout: torch.addmm(s.constant(5, 4) / 0, matrix(s, f, 7), s.constant(6, 4), beta=0)
    for layout in (torch.sparse_coo, torch.sparse_csr):
        yield lambda s, f=layout: matrix(s, f, 7) @ s.constant(6)
    yield lambda s: s.constant(5, 4).addmm_(matrix(s, None, 7), s.constant(6, 4))


HALVES = [torch.float16, torch.bfloat16]
REALS = [torch.float64, torch.float32, *HALVES]
COMPLEX = [torch.complex64]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]

# Each family's calls, and the dtypes in which they are made.
FAMILIES = {
    "adaptive_avg_pool": (adaptive("avg"), REALS),
    "adaptive_max_pool": (adaptive("max"), REALS),
    "avg_pool3d": (avg_pool3d(), REALS),
    "max_pool3d": (max_pool3d(), REALS),
    "fractional_max_pool": (fractional_max_pool(), REALS),
    "max_unpool": (max_unpool(), REALS),
    "linear": (resize("linear", 1), REALS),
    "bilinear": (resize("bilinear", 2), REALS),
    "trilinear": (resize("trilinear", 3), REALS),
    "bicubic": (resize("bicubic", 2), REALS),
    "bilinear_antialias": (resize("bilinear", 2, antialias=True), REALS),
    "bicubic_antialias": (resize("bicubic", 2, antialias=True), REALS),
    "reflection_pad": (pad("reflect"), REALS + COMPLEX),
    "replication_pad": (pad("replicate"), REALS + COMPLEX),
    "grid_sample_2d": (grid_sample(2), REALS),
    "grid_sample_3d": (grid_sample(3), REALS),
    "nll_loss": (nll_loss(), REALS),
    "embedding_bag": (embedding_bag(), REALS),
    "scatter_sum": (scatter("sum"), [*REALS, *COMPLEX, *INTEGERS, torch.bool]),
    "scatter_mean": (scatter("mean"), [*REALS, torch.int64]),
    "scatter_prod": (scatter("prod"), [*REALS, *INTEGERS, torch.bool]),
    "scatter_with_reduce": (scatter_with_reduce(), REALS + INTEGERS),
    "index_add": (index_add(), [*REALS, *COMPLEX, *INTEGERS, torch.bool]),
    "index_reduce": (index_reduce(), [*REALS, torch.int64]),
    "reads": (reads(), REALS + COMPLEX),
    "put": (put(), [*REALS, *COMPLEX, *INTEGERS, torch.bool]),
    "counting": (counting(), REALS),
    "median": (median(), REALS + INTEGERS),
    "scans": (scans(), REALS),
    "sparse_products": (sparse_products(), [torch.float64, torch.float32, *COMPLEX]),
}
CASES = {name: list(cases) for name, (cases, _) in FAMILIES.items()}
