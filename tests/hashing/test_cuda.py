import gc
import os
import subprocess
import sys

import pytest
import torch

from lightning_det.hashing import Hasher, fingerprint
from tests.hashing.samples import DTYPES, SIZES, by_definition, random_bytes, views

# Otherwise a kernel that fails to compile would pass, on the host.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The fingerprint")]


def model_state(layers, width=128):
    weights = [torch.randn(width, width, 3, 3, device="cuda") for _ in range(layers)]
    channels_last = [weight.to(memory_format=torch.channels_last) for weight in weights]
    return [*weights, *channels_last, *(weight.sum() for weight in weights)]


def test_one_list_of_everything():
    tensors = [view for dtype in DTYPES for view in views(dtype, "cuda").values()]
    tensors += [random_bytes(size + offset, "cuda")[offset:] for size in SIZES for offset in (0, 1, 2, 4, 8)]
    tensors += model_state(2)
    assert Hasher().submit(tensors).result() == [by_definition(tensor.cpu()) for tensor in tensors]


def test_submit_does_not_wait_for_the_device():
    tensors = [*model_state(2), torch.eye(3, device="cuda").to_sparse(), torch.ones(2, device="cuda").mul(1j).conj()]
    hasher, moved = Hasher(), [tensor.detach().clone() for tensor in tensors[:-1]] + tensors[-1:]
    expected = hasher.submit(tensors).result()
    torch.cuda._sleep(2_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        in_flight = [hasher.submit(step) for step in [tensors, moved] * 4] + [Hasher().submit(tensors)]
        assert not any(pending.ready() for pending in in_flight)
        with pytest.raises(RuntimeError, match="synchronizing"):
            tensors[0].cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(pending.result() == expected for pending in in_flight)


def test_the_current_stream_is_used():
    hasher, tensor = Hasher(), torch.zeros(1000, device="cuda")
    before = hasher.submit([tensor]).result()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        pending = hasher.submit([tensor.fill_(1)])
    assert pending.result() == [by_definition(torch.ones(1000))] != before


def test_launches_do_not_grow_with_the_tensors():
    def device_operations(tensors):
        fingerprint(tensors)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            Hasher().submit(tensors).result()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    assert 0 < device_operations(model_state(50)) == device_operations(model_state(1)) <= 5


def test_aligned_tensors_of_any_size_share_one_launch():
    tensors = [random_bytes(size, "cuda") for size in (*range(1, 34), 1023, 1025, 65_535, 65_541)]
    hasher = Hasher()
    assert hasher.submit(tensors).result() == [by_definition(tensor.cpu()) for tensor in tensors]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        hasher.submit(tensors).result()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 1


def test_the_bytes_after_a_tensor_do_not_count():
    data = random_bytes(32, "cuda")
    before = fingerprint(data[:21])
    data[21:] ^= 255
    assert fingerprint(data[:21]) == before
    data[20] ^= 1
    assert fingerprint(data[:21]) != before


def test_batches_of_changing_shapes_take_no_new_pinned_memory():
    batches = [[torch.randn(3, length, device="cuda") for _ in range(count)] for count, length in [(4, 9), (2, 7)] * 3]
    hasher = Hasher()
    hasher.submit(batches[0]).result()
    allocations = torch.cuda.host_memory_stats()["active_requests.allocated"]
    digests = [hasher.submit(batch).result() for batch in batches]
    assert torch.cuda.host_memory_stats()["active_requests.allocated"] == allocations
    longer = [*batches[0], *batches[1]]
    assert hasher.submit(longer).result() == digests[0] + digests[1]
    assert digests == [[by_definition(tensor.cpu()) for tensor in batch] for batch in batches]


def test_nothing_is_copied():
    tensors = model_state(20)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Hasher().submit(tensors).result()
    assert 0 < torch.cuda.max_memory_allocated() - before < 1 << 14


def test_new_sizes_compile_nothing():
    from triton import knobs

    fingerprint(model_state(1))
    compiled = []
    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        for layers in (2, 3, 16, 17):
            fingerprint(model_state(layers, width=4 * layers))
        assert compiled == []
        fingerprint(torch.zeros((2,) * 9, device="cuda").permute(*range(8, -1, -1)))
        assert len(compiled) == 1


@pytest.mark.parametrize("layout", ["aligned", "unaligned", "strided"])
def test_over_four_gibibytes(layout):
    rows, columns = 65537, 65552
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 3 * rows * columns:
        pytest.skip("needs 13 GB of free GPU memory")
    data = torch.randint(256, (rows, columns), dtype=torch.uint8, device="cuda")
    view = {"aligned": data, "unaligned": data.view(-1)[1:], "strided": data.t()}[layout]
    before = fingerprint(view)
    assert before == fingerprint(view.contiguous().cpu())
    data[-1, -1] ^= 1
    assert fingerprint(view) != before


@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_without_the_kernel_the_host_takes_over_and_says_so_once(missing, tmp_path):
    code = f"""
import sys, warnings
if {missing == "triton"}:
    sys.modules["triton"] = None
import torch
from lightning_det.hashing import fingerprint
values = torch.arange(6.0).view(2, 3).t()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert fingerprint(values.cuda()) == fingerprint(values) != fingerprint(values.cuda() + 1)
assert sum("copied to the host" in str(warning.message) for warning in caught) == 1
"""
    environment = os.environ | {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_pinned_memory_is_used_again_only_once_its_digests_are_read():
    hasher, tensors = Hasher(), [torch.full((100,), float(step), device="cuda") for step in range(6)]
    with torch.inference_mode():
        first = hasher.submit(tensors[:1])
    unread, found = hasher.submit(tensors[1:2]), first.result()
    allocations = torch.cuda.host_memory_stats()["active_requests.allocated"]
    later = [hasher.submit([tensor]).result()[0] for tensor in tensors[2:]]
    assert torch.cuda.host_memory_stats()["active_requests.allocated"] == allocations > 0
    assert first.result() == found
    assert [*found, *unread.result(), *later] == [by_definition(tensor.cpu()) for tensor in tensors]


def test_a_dropped_submission_writes_into_nobody_elses_pinned_memory():
    tensors = [torch.ones(8, device="cuda")]
    hasher = Hasher()
    hasher.submit(tensors).result()
    torch.cuda._sleep(500_000_000)
    hasher.submit(tensors)
    del hasher
    gc.collect()
    others = [torch.zeros(64, dtype=torch.int64).pin_memory() for _ in range(200)]
    torch.cuda.synchronize()
    assert not any(other.any() for other in others)


def test_a_repeated_small_submission_is_kernels_alone():
    hasher = Hasher()
    hasher.submit(model_state(2)).result()
    moved = model_state(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        digests = hasher.submit(moved).result()
    assert {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA} == {
        "_hash_chunks"
    }
    assert digests == [by_definition(tensor.cpu()) for tensor in moved]


@pytest.mark.parametrize("elements", [100_000, 20_000_000])
def test_a_used_table_follows_its_tensors(elements):
    """Only the larger one's addresses are uploaded."""
    hasher = Hasher()
    steps = [[torch.randn(elements, device="cuda"), torch.randn(3, device="cuda")] for _ in range(3)]
    expected = [[fingerprint(tensor.cpu()) for tensor in tensors] for tensors in steps]
    for step in (0, 1, 1, 2, 0):
        torch.cuda._sleep(10_000_000)
        assert hasher.submit(steps[step]).result() == expected[step]
