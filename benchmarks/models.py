"""Well-known networks with random weights, each with one batch of random data."""

import torch
from torch import Tensor, nn

from benchmarks.fitting import Learner

Job = tuple[Learner, tuple[Tensor, ...]]


def resnet18() -> Job:
    import transformers

    layout = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **layout))
    learner = Learner(net, lambda net, images, labels: net(images, labels).loss)
    return learner, (torch.randn(32, 3, 64, 64), torch.randint(1000, (32,)))


def gpt2(rows: int = 16, length: int = 1024, n_embd: int = 768) -> Job:
    import transformers

    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=n_embd, use_cache=False))
    net.loss_type = "ForCausalLM"
    return Learner(net, lambda net, ids: net(ids, labels=ids).loss), (torch.randint(50257, (rows, length)),)


def many_layers(layers: int = 100) -> Job:
    """Little arithmetic for each tensor, so that any cost by tensor shows."""
    net = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))
    return Learner(net, lambda net, rows: net(rows).square().mean()), (torch.randn(8, 16),)


def one_layer() -> Job:
    learner = Learner(nn.Linear(32, 2), lambda net, rows: net(rows).square().mean(), torch.optim.SGD)
    return learner, (torch.randn(8, 32),)
