"""The order of the segment sum is part of the package's arithmetic, so it is pinned to its definition."""

import sys

import numpy as np
import pytest
import torch

from lightning_det.kernels import launching, segments
from lightning_det.kernels.segments import group, group_index, group_lines, segment_add, segment_sum

LENGTHS = [0, 1, 255, 256, 257, 0, 3, 512, 3000, 70, 0]


def problem(device, outer=1, inner=3, dtype=torch.float32, weighted=False):
    generator = torch.Generator().manual_seed(2)
    keys = torch.arange(len(LENGTHS) + 1).repeat_interleave(torch.tensor([*LENGTHS, 300]))
    keys = keys[torch.randperm(len(keys), generator=generator)]
    source = (torch.randn(outer, len(keys), inner, generator=generator) * 20).to(device, dtype)
    weights = torch.randn(len(keys), generator=generator).to(device, segments.accumulator(dtype))
    return keys, group(keys.to(device), len(LENGTHS))._replace(weights=weights if weighted else None), source


def by_definition(keys, source, piece):
    def from_left_to_right(terms):
        return np.add.accumulate([np.zeros(source.size(2), np.float32), *terms])[-1]

    rows = [source[0].cpu()[keys == row].numpy() for row in range(len(LENGTHS))]
    pieces = [[from_left_to_right(terms[at : at + piece]) for at in range(0, len(terms), piece)] for terms in rows]
    return torch.from_numpy(np.stack([from_left_to_right(sums) for sums in pieces]))[None]


def test_follows_its_definition(device):
    keys, grouped, source = problem(device)
    found = segment_sum(grouped, source).cpu()
    assert torch.equal(found, by_definition(keys, source, 256))
    assert not torch.equal(found, by_definition(keys, source, 128))


def test_a_sum_depends_on_its_own_terms_alone(device):
    keys, grouped, source = problem(device)
    alone = segment_sum(group(torch.zeros(3000, dtype=torch.long, device=device), 1), source[:, keys == 8])
    assert torch.equal(segment_sum(grouped, source)[:, 8:9], alone)


def test_rows_without_terms_keep_their_bits(device):
    _, grouped, source = problem(device)
    target = torch.full((1, len(LENGTHS), 3), -0.0, device=device)
    segment_add(target, grouped, source.abs())
    assert target[0, :, 0].signbit().tolist() == [length == 0 for length in LENGTHS]


@pytest.mark.parametrize("rows", [254, 255, 256, 32766, 32767, 32768])
def test_keys_survive_being_narrowed(rows, device, monkeypatch):
    monkeypatch.setattr(launching, "_triton_failed", True)
    offsets, picks, _, _ = group(torch.tensor([rows, rows - 1, 0, rows - 1], device=device), rows)
    assert (offsets[[0, 1, -2, -1]].tolist(), picks.tolist()) == ([0, 1, 1, 3], [2, 1, 3, 0])


RANKED = [(1, 1), (7, 512), (100, 4097), (2000, 10_000), (250_000, 3)]
IN_BLOCKS = [(1, 24_576), (31, 24_577), (2000, 12_000), (10_000, 100_000), (262_143, 600)]
SORTED = [(300_000, 30_000), (2_000_000, 3)]


@pytest.mark.parametrize(("rows", "terms"), RANKED + IN_BLOCKS + SORTED)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("grouping", [group, group_index])
def test_an_index_is_grouped_in_its_order(grouping, rows, terms, dtype, device):
    limit = rows + (grouping is group)
    index = (torch.rand(terms, 3, generator=torch.Generator().manual_seed(0)) ** 2 * limit).to(device, dtype)[:, 1]
    offsets, picks, _, _ = grouping(index, rows)
    assert picks.tolist() == np.argsort(index.cpu().numpy(), kind="stable").tolist()
    assert offsets.tolist() == [0, *index.bincount(minlength=rows)[:rows].cumsum(0).tolist()]
    assert not launching._triton_failed


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "terms"), [(100, 1 << 20), (10_000, 300_000)])
def test_the_longest_index_is_grouped_as_by_sorting(rows, terms):
    index = (torch.rand(terms, device="cuda") ** 3 * rows).long().clamp(max=rows - 1)
    found = segments._group_with_triton(index, rows)
    assert all(map(torch.equal, found[:2], segments._group_by_sorting(index, rows)[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize(("terms", "places"), [(1, 1), (4, 32), (128, 128), (100, 2048), (513, 7), (2048, 512)])
def test_each_line_is_grouped_by_itself(terms, places):
    index = (torch.rand(terms, 5, device="cuda") ** 2 * places).long().clamp(max=places - 1).T
    among_all = index + places * torch.arange(5, device="cuda")[:, None]
    expected = segments._group_by_sorting(among_all.flatten(), 5 * places)
    assert all(map(torch.equal, group_lines(index, places)[:2], expected[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_short_segments_along_the_last_axis_give_the_bits_of_the_cpu(dtype):
    generator = torch.Generator().manual_seed(0)
    keys = (torch.rand(3000, generator=generator) ** 6 * 1000).long()
    source = torch.randn(19, 3000, 1, generator=generator).to(dtype)
    found = []
    for device in ("cpu", "cuda"):
        grouped = group(keys.to(device), 1000)
        total = segment_sum(grouped, source.to(device))
        segment_add(total, grouped, source.flip(0).to(device))
        found.append(total.cpu())
    assert not launching._triton_failed
    assert torch.equal(*found)


@pytest.mark.gpu
def test_calls_of_other_lengths_share_a_remembered_launch():
    from lightning_det.kernels.ranking_triton import _rank
    from lightning_det.kernels.segments_triton import _sum_pieces, _sum_segments

    def remembered_after(rows, terms, width):
        index = torch.arange(terms, device="cuda") % rows
        found = segment_sum(group_index(index, rows), torch.ones(1, terms, width, device="cuda"))
        assert torch.equal(found[0], index.bincount().float()[:, None].expand(-1, width))
        return [len(launcher._versions) for launcher in (_rank, _sum_pieces, _sum_segments)]

    first = remembered_after(16, 512, 44)
    assert remembered_after(1, 257, 44) == remembered_after(33, 1001, 44) == first
    assert remembered_after(16, 512, 45) != first


@pytest.mark.gpu
def test_a_remembered_launch_tells_dtypes_and_alignments_apart():
    _, grouped, source = problem("cuda", inner=64)
    shifted = torch.cat([source.new_zeros(1), source.flatten()])[1:].view_as(source)
    expected = segment_sum(grouped, source)
    for _ in range(2):
        assert torch.equal(segment_sum(grouped, source), expected)
        assert torch.equal(segment_sum(grouped, shifted), expected)
        torch.testing.assert_close(segment_sum(grouped, source.double()).float(), expected, rtol=0, atol=0.01)
    assert not launching._triton_failed


def test_gathering_in_parts_changes_nothing(monkeypatch):
    _, grouped, source = problem("cpu", outer=3, weighted=True)
    whole = segment_sum(grouped, source)
    monkeypatch.setattr(segments, "_GATHERED_ELEMENTS", 100)
    assert torch.equal(segment_sum(grouped, source), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(("outer", "inner", "weighted"), [(1, 1, False), (3, 5, True), (1, 64, True), (2, 300, False)])
def test_triton_gives_the_bits_of_the_cpu(outer, inner, weighted, dtype):
    results = []
    for device in ("cpu", "cuda"):
        _, grouped, source = problem(device, outer, inner, dtype, weighted)
        total = segment_sum(grouped, source)
        target = total.clone().transpose(1, 2).contiguous().transpose(1, 2)
        segment_add(target, grouped, source.flip(2))
        results.append([total.cpu(), target.cpu()])
    assert not launching._triton_failed
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(1, 32, 1, 1), (16, 16, 4, 2)])
def test_the_tiling_changes_no_bit(tile, monkeypatch):
    from lightning_det.kernels import segments_triton

    _, grouped, source = problem("cuda", inner=48, weighted=True)
    tuned = segment_sum(grouped, source)
    monkeypatch.setattr(segments_triton, "choose_tile", lambda *_: segments_triton.Tile(*tile))
    assert torch.equal(segment_sum(grouped, source), tuned)


@pytest.mark.gpu
def test_without_triton_it_warns_once_and_gives_the_same_bits(monkeypatch, recwarn):
    _, grouped, source = problem("cuda", weighted=True)
    with_triton = segment_sum(grouped, source)
    monkeypatch.setattr(launching, "_triton_failed", False)
    monkeypatch.setitem(sys.modules, "lightning_det.kernels.segments_triton", None)
    for _ in range(2):
        assert torch.equal(segment_sum(grouped, source), with_triton)
    assert sum("install Triton" in str(warning.message) for warning in recwarn) == 1
