"""Small indexed sums take one launch, and give the bits of the segment sum."""

import sys

import pytest
import torch

from lightning_det import deterministic_mode
from lightning_det.kernels import launching, scatter, small_sums

# The target's shape, the indexed dimension, the terms, and how strongly they crowd into the first rows.
CALLS = {
    "even": ((1000, 64), 0, 10_000, 1),
    "long rows": ((1000, 64), 0, 16_000, 8),
    "wide": ((3300, 300), 0, 7000, 3),
    "a batch of graphs": ((4096, 4, 8), 0, 65_536, 4),
    "an odd width": ((3300, 301), 0, 7000, 1),
    "one row": ((1, 5), 0, 9000, 1),
    "a vector": ((15,), -1, 4097, 2),
    "one term": ((70, 3), 0, 1, 1),
    "a middle dimension": ((2, 3, 50, 4, 5), 2, 700, 1),
    "the last dimension": ((6, 50), 1, 700, 1),
}


def operands(name, dtype=torch.float32, index_dtype=torch.int64):
    shape, dim, terms, crowding = CALLS[name]
    generator = torch.Generator().manual_seed(0)
    source_shape = list(shape)
    source_shape[dim] = terms
    target, source = ((torch.randn(size, generator=generator) * 20).to(dtype) for size in (shape, source_shape))
    index = (torch.rand(terms, generator=generator) ** crowding * shape[dim]).to(index_dtype)
    return target, dim, index, source


def spread(dim, index, source):
    return index.expand(source.movedim(dim, -1).shape).movedim(-1, dim)


def segment_sum_on_the_cpu(target, dim, index, source):
    result = target.clone()
    scatter.reduce_into(result, dim % target.ndim, spread(dim, index, source), source)
    return result


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "index_dtype"),
    [
        *((name, torch.float32, torch.int64) for name in CALLS),
        *(("long rows", dtype, torch.int32) for dtype in (torch.bfloat16, torch.float64, torch.int32)),
    ],
    ids=str,
)
def test_one_launch_gives_the_bits_of_the_cpu(name, dtype, index_dtype, launches):
    target, dim, index, source = operands(name, dtype, index_dtype)
    expected = segment_sum_on_the_cpu(target, dim, index, source)
    target, index, source = (tensor.cuda() for tensor in (target, index, source))
    with deterministic_mode(fill_uninitialized_memory=True):
        by_index = target.index_add(dim, index, source)
        scattered = target.scatter_add_(dim, spread(dim, index, source), source)
    assert launches == ["small_sums_triton"] * 2
    assert torch.equal(by_index.cpu(), expected)
    assert torch.equal(scattered.cpu(), expected)


def test_another_order_gives_other_bits():
    target, dim, index, source = operands("a vector")
    expected = segment_sum_on_the_cpu(target, dim, index, source)
    assert not torch.equal(segment_sum_on_the_cpu(target, dim, index.flip(0), source.flip(0)), expected)


@pytest.mark.gpu
def test_strided_and_unaligned_operands_are_read_where_they_lie(launches):
    target, dim, index, source = operands("even")
    expected = segment_sum_on_the_cpu(target, dim, index, source)
    with deterministic_mode():
        assert torch.equal(target.cuda().index_add(dim, index.cuda(), source.cuda()).cpu(), expected)
        index = torch.stack([index, index], 1).cuda()[:, 1]
        source = torch.nn.functional.pad(source, (1, 2)).cuda()[:, 1:-2]
        assert torch.equal(target.cuda().index_add(dim, index, source).cpu(), expected)
        shifted = torch.cat([target.new_zeros(1), target.flatten()]).cuda()[1:].view_as(target)
        assert torch.equal(shifted.index_add_(dim, index, source.contiguous()).cpu(), expected)
        shifted = torch.cat([source.new_zeros(1), source.flatten()])[1:].view_as(source)
        assert torch.equal(target.cuda().index_add(dim, index, shifted).cpu(), expected)
    assert launches == ["small_sums_triton"] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arrange",
    [lambda x: torch.cat([x, x], 4)[..., :5], lambda x: x.mT.contiguous().mT, lambda x: x[:1, ..., :1].expand_as(x)],
    ids=["split off", "transposed", "broadcast"],
)
def test_a_source_whose_rows_lie_apart_takes_one_launch_too(arrange, launches):
    target, dim, index, source = operands("a middle dimension")
    expected = segment_sum_on_the_cpu(target, dim, index, arrange(source))
    with deterministic_mode():
        found = target.cuda().index_add(dim, index.cuda(), arrange(source.cuda()))
    assert launches == ["small_sums_triton"]
    assert torch.equal(found.cpu(), expected)


def test_a_large_source_is_not_copied_whole():
    def is_taken(terms):
        return small_sums._from_layouts((1000, 64), 0, (terms,), (1,), (terms, 64), (1, terms), False) is not None

    assert is_taken(100_000)
    assert not is_taken(1_000_000)


@pytest.mark.gpu
def test_a_longer_index_is_grouped_first(launches):
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(2, 1500, 12, generator=generator)
    source = torch.randn(2, 30_000, 20, generator=generator)
    index = (torch.rand(30_000, generator=generator) ** 4 * 1500).long()
    expected = segment_sum_on_the_cpu(target, 1, index, source[..., 3:15])
    with deterministic_mode(fill_uninitialized_memory=True):
        found = target.cuda().index_add(1, index.cuda(), source.cuda()[..., 3:15])
    assert launches == ["grouping_triton", "segments_triton"]
    assert torch.equal(found.cpu(), expected)


@pytest.mark.gpu
def test_rows_without_terms_keep_their_bits():
    target = torch.full((3,), -0.0, device="cuda")
    with deterministic_mode():
        target.index_add_(0, torch.tensor([1], device="cuda"), torch.zeros(1, device="cuda"))
    assert target.signbit().tolist() == [True, False, True]


@pytest.mark.gpu
def test_without_triton_the_bits_are_the_same(monkeypatch):
    target, dim, index, source = operands("a middle dimension")
    monkeypatch.setattr(launching, "_triton_failed", False)
    monkeypatch.setitem(sys.modules, "lightning_det.kernels.small_sums_triton", None)
    with deterministic_mode(), pytest.warns(match="install Triton"):
        found = target.cuda().index_add(dim, index.cuda(), source.cuda())
    assert torch.equal(found.cpu(), segment_sum_on_the_cpu(target, dim, index, source))


def is_small(target, dim, index, source):
    layouts = index.shape, index.stride(), source.shape, source.stride()
    call = small_sums._from_layouts(target.shape, dim, *layouts, True)
    return call is not None and call.tiling is not None


def test_no_target_is_small_that_pytorchs_kernel_should_get():
    index = torch.zeros(1, dtype=torch.int64)
    for elements, small in [(scatter.LARGE_TARGET, True), (scatter.LARGE_TARGET + 128, False)]:
        target = torch.empty(elements // 128, 128, device="meta")
        assert is_small(target, 0, spread(0, index, target[:1]), target[:1]) == small


def test_other_calls_are_not_taken():
    target, dim, index, source = operands("even")
    repeated = spread(dim, index, source)
    assert is_small(target, dim, repeated, source)
    assert not is_small(target, dim, repeated.contiguous(), source)
    assert not is_small(target, dim, repeated[:-1], source)
    assert not is_small(target, dim, repeated[:0], source[:0])
    assert not is_small(target[:, 1:], dim, repeated, source)
    assert not is_small(target, 2, repeated, source)
    assert not is_small(target[:1].expand(100_000, -1), dim, repeated, source)
