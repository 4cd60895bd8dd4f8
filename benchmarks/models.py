"""Well-known networks with random weights, each with one batch of random data."""

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.fitting import Learner

Job = tuple[Learner, tuple[Tensor, ...]]


def resnet18() -> Job:
    layout = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **layout))
    learner = Learner(net, lambda net, images, labels: net(images, labels).loss)
    return learner, (torch.randn(32, 3, 64, 64), torch.randint(1000, (32,)))


def resnet50(rows: int = 128) -> Job:
    import torchvision

    net = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(rows, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    learner = Learner(net, lambda net, images, labels: F.cross_entropy(net(images), labels))
    return learner, (images, torch.randint(1000, (rows,)))


def gpt2(rows: int = 16, length: int = 1024, **options: object) -> Job:
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **options))
    net.loss_type = "ForCausalLM"
    return Learner(net, lambda net, ids: net(ids, labels=ids).loss), (torch.randint(50257, (rows, length)),)


def gpt2_without_a_mask() -> Job:
    """Once compiled, transformers passes attention a mask. For a name it does not know, it passes ``is_causal``."""
    transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
    return gpt2(attn_implementation="causal")


def one_layer() -> Job:
    learner = Learner(nn.Linear(32, 2), lambda net, rows: net(rows).square().mean(), torch.optim.SGD)
    return learner, (torch.randn(8, 32),)
