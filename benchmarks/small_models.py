"""Networks whose step takes a few milliseconds, so that any fixed cost shows."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.fitting import Learner
from benchmarks.models import Job

_MOLECULES = 128
_ATOMS = 26
_BONDS = 28


def _layers(*widths: int) -> nn.Sequential:
    net = nn.Sequential(nn.Linear(widths[0], widths[1]))
    for width in widths[2:]:
        net.extend([nn.ReLU(), nn.Linear(net[-1].out_features, width)])
    return net


def mlp() -> Job:
    learner = Learner(_layers(784, 1024, 1024, 1024, 10), lambda net, rows, labels: F.cross_entropy(net(rows), labels))
    return learner, (torch.randn(1024, 784), torch.randint(10, (1024,)))


class HashGrid(nn.Module):
    """An image as a field: each level hashes the four corners of a point's cell into a table, and blends their rows."""

    def __init__(self, levels: int = 8, rows: int = 1 << 17) -> None:
        super().__init__()
        self.tables = nn.ParameterList(torch.randn(rows, 2) / 100 for _ in range(levels))
        self.head = _layers(2 * levels, 64, 64, 3)
        self.register_buffer("corners", torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]))

    def forward(self, points: Tensor) -> Tensor:
        features = []
        for level, table in enumerate(self.tables):
            scaled = points[:, None] * (16 << level)
            cells = scaled.long() + self.corners
            weights = (1 - (scaled - cells).abs()).prod(2, keepdim=True)
            rows = (cells[..., 0] ^ cells[..., 1] * 2_654_435_761) % len(table)
            features.append((F.embedding(rows, table) * weights).sum(1))
        return self.head(torch.cat(features, 1))


def hash_grid() -> Job:
    learner = Learner(HashGrid(), lambda net, points, colours: F.mse_loss(net(points), colours))
    return learner, (torch.rand(1 << 16, 2), torch.rand(1 << 16, 3))


def gin() -> Job:
    from torch_geometric.nn import GIN, global_add_pool

    def loss(net: nn.Module, atoms: Tensor, bonds: Tensor, molecules: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(global_add_pool(net(atoms, bonds), molecules, _MOLECULES), targets)

    molecules = torch.arange(_MOLECULES)
    bonds = (torch.randint(_ATOMS, (2, _MOLECULES, _BONDS)) + molecules[:, None] * _ATOMS).flatten(1)
    atoms = torch.randn(_MOLECULES * _ATOMS, 9)
    batch = atoms, torch.cat([bonds, bonds.flip(0)], 1), molecules.repeat_interleave(_ATOMS), torch.randn(_MOLECULES, 1)
    return Learner(GIN(9, 300, 5, 1, norm="batch_norm"), loss), batch
