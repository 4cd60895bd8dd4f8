"""The deterministic kernels against PyTorch's, on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import attention
from benchmarks import kernels_operators as operators
from benchmarks.kernels_operators import Workload, indices, values, with_backward
from benchmarks.timing import OURS, Mode, report, seconds_under, take_turns
from lightning_det import deterministic_mode

NODES, EDGES = 169_343, 2_315_598
ROUNDS = 7
SECONDS_A_SAMPLE = 0.03

MODES: dict[str, Mode] = {
    "nondeterministic": nullcontext,
    OURS: partial(deterministic_mode, portable_dropout=True),
    "PyTorch deterministic": partial(deterministic_mode, kernels=False),
}
# The most that lightning_det may cost, as a multiple of the nondeterministic time.
TARGETS = {
    "scatter_add_, 2.3M x 256 into 169k": 1.0,
    "scatter_add_, 1M x 64 into 100": 1.0,
    "scatter_add_, 2.3M x 256 into 169k, Zipf indices": 1.0,
    "scatter_add_, 1M x 64 into 100, Zipf indices": 1.0,
    "GCN step": 1.10,
    "GAT step": 1.10,
    "segmentation step, ResNet-50": 1.15,
    "segmentation step, 3 layers": 1.15,
    "scatter_add_, 10k x 64 into 1k": 3,
    "scatter_add_, 7k x 300 into 3.3k": 3,
    "scatter_add_, 20k x 128 into 4k": 3,
    "scatter_add_, 100k x 64 into 10k": 3,
    "ctc_loss": 2,
    "deform_conv2d": 2,
    **{attention.title(*call): 1.2 for call in attention.CALLS},
}


def skewed(limit: int, count: int) -> Tensor:
    """Indices whose frequencies follow Zipf's law."""
    return (limit ** torch.rand(count, device="cuda")).long() - 1


def scatter() -> Iterator[tuple[str, Workload]]:
    for title, index, rows, width in [
        ("2.3M x 256 into 169k", indices(NODES, EDGES), NODES, 256),
        ("2.3M x 256 into 169k, Zipf indices", skewed(NODES, EDGES), NODES, 256),
        ("1M x 64 into 100", indices(100, 1_000_000), 100, 64),
        ("1M x 64 into 100, Zipf indices", skewed(100, 1_000_000), 100, 64),
        ("10k x 64 into 1k", indices(1000, 10_000), 1000, 64),
        ("10k x 64 into 1k, Zipf indices", skewed(1000, 10_000), 1000, 64),
        ("7k x 300 into 3.3k", indices(3300, 7000), 3300, 300),
        ("20k x 128 into 4k", indices(4000, 20_000), 4000, 128),
        ("20k x 128 into 4k, Zipf indices", skewed(4000, 20_000), 4000, 128),
        ("100k x 64 into 10k", indices(10_000, 100_000), 10_000, 64),
        ("100k x 64 into 10k, Zipf indices", skewed(10_000, 100_000), 10_000, 64),
    ]:
        source = values(len(index), width)
        spread = index[:, None].expand_as(source)
        yield f"scatter_add_, {title}", partial(values(rows, width).scatter_add_, 0, spread, source)


def training_step(model: nn.Module, loss: Callable[[], Tensor]) -> Workload:
    optimizer = torch.optim.Adam(model.cuda().parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def graphs() -> Iterator[tuple[str, Workload]]:
    from torch_geometric.nn import GAT, GCN

    features, edges, labels = values(NODES, 128), indices(NODES, 2, EDGES), indices(40, NODES)
    for title, model in [("GCN", GCN(128, 256, 3, 40)), ("GAT", GAT(128, 256, 3, 40, heads=4))]:
        yield f"{title} step", training_step(model, lambda model=model: F.cross_entropy(model(features, edges), labels))


class PyramidSegmenter(nn.Module):
    def __init__(self, backbone: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.levels = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), nn.Conv2d(width, width // 4, 1), nn.ReLU())
            for size in (1, 2, 3, 6)
        )
        self.head = nn.Sequential(convolution(2 * width, width // 4, 1), nn.Conv2d(width // 4, classes, 1))

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)
        levels = [F.interpolate(level(features), features.shape[2:], mode="bilinear") for level in self.levels]
        return F.interpolate(self.head(torch.cat([features, *levels], 1)), image.shape[2:], mode="bilinear")


def convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def segmentation() -> Iterator[tuple[str, Workload]]:
    from torchvision.models import resnet50

    images, labels = values(8, 3, 512, 512), indices(21, 8, 512, 512)
    resnet = nn.Sequential(*list(resnet50(replace_stride_with_dilation=[False, True, True]).children())[:-2])
    shallow = nn.Sequential(convolution(3, 64, 2), convolution(64, 128, 2), convolution(128, 256, 2))
    for title, backbone, width in [("ResNet-50", resnet, 2048), ("3 layers", shallow, 256)]:
        model = PyramidSegmenter(backbone, width, 21)
        step = training_step(model, lambda model=model: F.cross_entropy(model(images), labels))
        yield f"segmentation step, {title}", step


def dropout() -> Iterator[tuple[str, Workload]]:
    yield "portable dropout", with_backward(F.dropout, values(16, 1024, 3072))


GROUPS = (
    *(attention.attention, scatter, graphs, segmentation, dropout),
    *(operators.pooling, operators.resampling, operators.losses),
    *(operators.indexed, operators.sparse, operators.statistics, operators.vision),
)


def measure(group: Callable[[], Iterator[tuple[str, Workload]]]) -> None:
    """Times each workload under each mode that does not refuse it."""
    for title, workload in group():
        measures = {}
        for name, mode in MODES.items():
            try:
                calls = max(1, round(SECONDS_A_SAMPLE / seconds_under(mode, workload, 1, torch.cuda.synchronize)))
                measures[name] = partial(seconds_under, mode, workload, calls, torch.cuda.synchronize)
            except RuntimeError as error:
                if name == OURS or "does not have a deterministic" not in str(error):
                    raise
        report(title, take_turns(measures, ROUNDS), TARGETS.get(title))
