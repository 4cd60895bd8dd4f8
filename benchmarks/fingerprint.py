"""The fingerprint against its yardsticks. Run with ``python -m benchmarks.fingerprint``."""

import itertools

import torch
import xxhash

from benchmarks.timing import Timing, alternate
from lightning_det.fingerprint import Hasher


def gpt2_small_parameters(device: str) -> list[torch.Tensor]:
    norm = [(768,), (768,)]
    attention = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp = [(768, 3072), (3072,), (3072, 768), (768,)]
    shapes = [(50257, 768), (1024, 768), *(norm + attention + norm + mlp) * 12, *norm]
    return [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]


def report(title: str, timings: dict[str, Timing]) -> None:
    """Print each contender's time, and its speed as a multiple of the first one's."""
    print(title)
    yardstick = next(iter(timings.values())).median
    for name, timing in timings.items():
        print(f"  {name:<34}{timing!s:<34}{yardstick / timing.median:.2f}x")


def on_host() -> None:
    hasher = Hasher()
    large = torch.randn(1 << 26)
    data = large.numpy()
    contenders = {
        "xxhash.xxh3_64": lambda: xxhash.xxh3_64(data).intdigest(),
        "fingerprint": lambda: hasher.submit([large]).result(),
    }
    report("Host, 256 MiB", alternate(contenders))

    small = [torch.randn(10, 10) for _ in range(100)]
    contenders = {
        "xxhash of Tensor.numpy()": lambda: [xxhash.xxh3_64_intdigest(tensor.numpy()) for tensor in small],
        "fingerprint": lambda: hasher.submit(small).result(),
    }
    report("Host, 100 tensors of 400 bytes", alternate(contenders, calls=20))


def one_large_tensor() -> None:
    hasher = Hasher()
    large = torch.randn(1 << 28, device="cuda")
    contenders = {
        "x.sum()": large.sum,
        "fingerprint": lambda: hasher.submit([large]),
        "fingerprint, unaligned": lambda: hasher.submit([large[1:]]),
    }
    report("GPU, 1 GiB", alternate(contenders, calls=20, synchronize=torch.cuda.synchronize))


def many_parameters() -> None:
    hasher, moving_hasher = Hasher(), Hasher()
    parameters = gpt2_small_parameters("cuda")
    moving = itertools.cycle([parameters, gpt2_small_parameters("cuda")])
    contenders = {
        "torch.hash_tensor on each": lambda: [torch.hash_tensor(parameter) for parameter in parameters],
        "fingerprint": lambda: hasher.submit(parameters).result(),
        "fingerprint, not waiting for it": lambda: hasher.submit(parameters),
        "fingerprint, new addresses": lambda: moving_hasher.submit(next(moving)).result(),
    }
    with torch.no_grad():
        timings = alternate(contenders, calls=10, synchronize=torch.cuda.synchronize)
    report("GPU, GPT-2 small's 148 parameters, host time included", timings)


def channels_last_weights() -> None:
    widths = [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3
    contiguous = [torch.randn(width, width, 3, 3, device="cuda") for width in widths * 3]
    strided = [weight.to(memory_format=torch.channels_last) for weight in contiguous]
    hasher, strided_hasher = Hasher(), Hasher()
    contenders = {
        "contiguous": lambda: hasher.submit(contiguous),
        "channels-last": lambda: strided_hasher.submit(strided),
    }
    timings = alternate(contenders, calls=10, synchronize=torch.cuda.synchronize)
    report("GPU, ResNet-50's 3 x 3 weights and Adam's two moments of them", timings)


if __name__ == "__main__":
    on_host()
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        one_large_tensor()
        many_parameters()
        channels_last_weights()
