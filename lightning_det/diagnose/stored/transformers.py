"""Reads the weights and the optimizer's state from a checkpoint folder of Hugging Face's Trainer."""

import re
from typing import Any

import torch

from lightning_det.diagnose.stored.ledgers import Folder

_OPTIMIZER_FILE = "optimizer.pt"
# PEFT stores a LoRA tensor without its adapter's name.
_LORA = re.compile(r"(\.lora_\w+)(?=\.weight$|\.bias$|$)")


def tensors_in(folder: Folder) -> dict[str, Any]:
    """Under the keys of a Lightning checkpoint."""
    from safetensors.torch import load

    weights: dict[str, torch.Tensor] = {}
    optimizers = []
    for name in folder.listing():
        path = folder.child(name).root
        if name.endswith(".safetensors"):
            weights |= {_LORA.sub(r"\1.default", key): item for key, item in load(folder.fs.cat_file(path)).items()}
        elif name == _OPTIMIZER_FILE:
            with folder.fs.open(path, "rb") as file:
                optimizers.append(torch.load(file, map_location="cpu", weights_only=True))
    return {"state_dict": weights, "optimizer_states": optimizers}
