"""A small CNN and a small transformer, into which a change is planted by its name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lightning_det import DeterministicLoop

STEPS = 20
BATCHES_PER_UPDATE = 2
_WIDTH = 64
_HEADS = 4
_TOKENS = 24
_WORDS = 97


@dataclass(frozen=True)
class Program:
    model: str  # "cnn" or "transformer"
    precision: str  # "float32" or "bf16", which is autocast over float32 weights
    change: str = ""
    seed: int = 0


class Apply(nn.Module):
    """Applies the function that the change names, or else the usual one."""

    def __init__(self, change: str, usual: Callable[..., Tensor], changed: dict[str, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.function = changed.get(change, usual)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, *, scale: float = 0.25, diagonal: int = 1, early: bool = False) -> Tensor:
    scores = (q / 3) @ k.mT * (3 * scale) if early else q @ k.mT * scale
    future = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).triu(diagonal)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


_ATTENTIONS: dict[str, Callable[..., Tensor]] = {
    "fused attention": lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
    "scale before the product": lambda *qkv: _attend(*qkv, early=True),
    "keys in another order": lambda q, k, v: _attend(q.flip(-1), k.flip(-1), v),
    "lost scale": lambda *qkv: _attend(*qkv, scale=1.0),
    "scale of the whole width": lambda *qkv: _attend(*qkv, scale=_WIDTH**-0.5),
    "mask off by one": lambda *qkv: _attend(*qkv, diagonal=2),
    "detached keys": lambda q, k, v: _attend(q, k.detach(), v),
    "queries and keys swapped": lambda q, k, v: _attend(k, q, v),
}
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "GELU written out": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "GELU by erfc": lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)),
    "GELU by tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "SiLU for GELU": functional.silu,
}
_POOLS: dict[str, Callable[..., Tensor]] = {
    "mean of means": lambda x: x.mean(3).mean(2),
    "sum of parts": lambda x: (x / 9).sum((2, 3)) * (9 / 64),
    "pool drops a row": lambda x: x[:, :, :-1].mean((2, 3)),
    "sum for mean": lambda x: x.sum((2, 3)),
}


class Linear(nn.Linear):
    change = ""

    def forward(self, x: Tensor) -> Tensor:
        if self.change == "product in two halves":
            halves = zip(x.chunk(2, -1), self.weight.chunk(2, -1), (self.bias, None), strict=True)
            return torch.add(*(functional.linear(*half) for half in halves))
        if self.change == "bias added apart":
            product = functional.linear(x, self.weight)
            return product + self.bias.to(product.dtype)
        return super().forward(x)


class LayerNorm(nn.LayerNorm):
    change = ""

    def forward(self, x: Tensor) -> Tensor:
        if self.change not in ("norm written out", "unbiased variance"):
            return super().forward(x)
        variance = x.var(-1, keepdim=True, correction=int(self.change == "unbiased variance"))
        return (x - x.mean(-1, keepdim=True)) / (variance + self.eps).sqrt() * self.weight + self.bias


class Conv(nn.Conv2d):
    change = ""

    def forward(self, x: Tensor) -> Tensor:
        if self.change == "convolution as a product":
            product = self.weight.flatten(1) @ functional.unfold(x, 3, padding=1)
            return product.unflatten(2, x.shape[2:])
        if self.change == "channels in two halves":
            halves = zip(x.chunk(2, 1), self.weight.chunk(2, 1), strict=True)
            return torch.add(*(functional.conv2d(*half, padding=1) for half in halves))
        if self.change == "channels in another order":
            return functional.conv2d(x.flip(1), self.weight.flip(1), padding=1)
        return super().forward(x)


class Block(nn.Module):
    def __init__(self, change: str) -> None:
        super().__init__()
        self.change = change
        self.norm = LayerNorm(_WIDTH, eps=1e-3 if change == "wrong epsilon" else 1e-5)
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.attend = Apply(change, _attend, _ATTENTIONS)
        self.out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            Apply(change, functional.gelu, _ACTIVATIONS),
            Linear(4 * _WIDTH, _WIDTH),
        )
        self.norm.change = change
        self.mlp[3].change = change

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(*heads).transpose(1, 2).flatten(2))
        if self.change == "recomputed activations":
            return x + checkpoint(self.mlp, x, use_reentrant=False)
        return x + self.mlp(x)


class Transformer(nn.Module):
    """The changes to a layer are planted in the second block."""

    def __init__(self, change: str) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, _WIDTH)
        self.positions = nn.Embedding(_TOKENS, _WIDTH)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.drop = nn.Dropout(0.1)
        self.body = nn.Sequential(Block(""), Block(change), nn.LayerNorm(_WIDTH))
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.drop(self.words(tokens) + self.positions.weight))).flatten(0, 1)


def _stage(inputs: int, outputs: int, change: str) -> nn.Sequential:
    padding = "replicate" if change == "other padding" else "zeros"
    conv = Conv(inputs, outputs, 3, padding=1, bias=False, padding_mode=padding)
    conv.change = change
    epsilon = 1e-3 if change == "wrong epsilon" else 1e-5
    norm = nn.BatchNorm2d(outputs, eps=epsilon, momentum=0.01 if change == "wrong momentum of a norm" else 0.1)
    leaks = {"leaky ReLU": lambda x: functional.leaky_relu(x, 0.1)}
    return nn.Sequential(conv, norm, Apply(change, functional.relu, leaks))


class Cnn(nn.Module):
    """The changes to a layer are planted in the second stage, or after the last."""

    def __init__(self, change: str) -> None:
        super().__init__()
        self.body = nn.Sequential(_stage(3, 16, ""), _stage(16, 16, change), nn.MaxPool2d(2), _stage(16, 32, ""))
        self.pool = Apply(change, lambda x: x.mean((2, 3)), _POOLS)
        self.drop = nn.Dropout(0.1)
        self.head = Linear(32, 10)
        self.head.change = change

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.drop(self.pool(self.body(images))))


def _batch(model: str) -> tuple[Tensor, Tensor]:
    """Both tasks can be learnt, so the gradients are not mere noise."""
    if model == "cnn":
        labels = torch.randint(10, (8,))
        waves = torch.sin(torch.arange(16) * (labels.view(-1, 1, 1, 1) + 1) / 4)
        return waves + torch.randn(8, 3, 16, 16), labels
    tokens = (torch.randint(_WORDS, (4, 1)) + torch.randint(1, 3, (4, _TOKENS + 1)).cumsum(1)) % _WORDS
    return tokens[:, :-1], tokens[:, 1:].flatten()


def _optimizer(model: nn.Module, program: Program) -> torch.optim.Optimizer:
    change = program.change
    groups: list[dict[str, Any]] = [
        {"params": [item for item in model.parameters() if item.dim() > 1]},
        {"params": [item for item in model.parameters() if item.dim() == 1]},
    ]
    groups[1]["weight_decay"] = 0.01 if change == "decay on biases" else 0.0
    options: dict[str, Any] = {"weight_decay": 0.01, "fused": change == "fused optimizer" or None}
    if program.model == "cnn":
        return torch.optim.SGD(groups, 0.05, momentum=0.9, **options)
    return torch.optim.AdamW(groups, 1e-3, eps=1e-6 if change == "wrong epsilon of Adam" else 1e-8, **options)


def _loss(logits: Tensor, labels: Tensor, change: str) -> Tensor:
    logits = logits.float()
    if change == "loss written out":
        return (logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean()
    if change == "loss by softmax":
        return functional.nll_loss(logits.softmax(1).log(), labels)
    if change == "softmax twice":
        logits = logits.softmax(1)
    return functional.cross_entropy(logits, labels, label_smoothing=0.1 if change == "stray smoothing" else 0.0)


def train(program: Program) -> None:
    change = program.change
    torch.set_num_threads(2 if change == "two threads" else 1)
    torch.manual_seed(program.seed)
    model: Any = Cnn(change) if program.model == "cnn" else Transformer(change)
    if change == "channels last":
        model.to(memory_format=torch.channels_last)
    if change == "torch.compile":
        model.body.compile(fullgraph=True)
    optimizer = _optimizer(model, program)
    divisor = 1 if change == "accumulation without the division" else BATCHES_PER_UPDATE
    with DeterministicLoop(model, optimizer) as loop:
        for _ in loop.steps(STEPS):
            if change != "missing zero_grad":
                optimizer.zero_grad()
            for _ in range(BATCHES_PER_UPDATE):
                inputs, labels = _batch(program.model)
                if change == "zero_grad in each batch":
                    optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16, enabled=program.precision == "bf16"):
                    loss = _loss(model(inputs), labels, change) / divisor
                loop.record(loss=loss)
                loss.backward()
            if change == "stray clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
