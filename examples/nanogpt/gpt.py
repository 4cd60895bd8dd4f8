"""A very small GPT over bytes, and text that ships with Python to train it on."""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

CONTEXT = 32
_WIDTH = 32
_BYTES = 256


def corpus() -> dict[str, torch.Tensor]:
    """The language reference that `help()` shows."""
    text = "".join(topics[name] for name in sorted(topics))
    tokens = torch.tensor(list(text.encode()))
    cut = len(tokens) * 9 // 10
    return {"train": tokens[:cut], "val": tokens[cut:]}


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, _WIDTH)
        self.positions = nn.Embedding(CONTEXT, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 2, 4 * _WIDTH, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _BYTES)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Returns the loss of predicting each next byte."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(inputs) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
