"""What ranks that share a GPU need to know of it."""

import os
import re

import torch

# The least that PyTorch accepts.
_KEEP_BLOCKS_WHOLE = "max_split_size_mb:21"


class Card:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device, self.total_bytes = device, properties.total_memory
        self.name = f"{properties.uuid} as {device}"

    def finish_stream(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def keep_blocks_whole(self, wanted: bool) -> None:
        """A gradient that is cut from a freed activation's block would keep all of that from being given back."""
        users = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
        if not re.search("split|segment|backend", users):
            torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [_KEEP_BLOCKS_WHOLE * wanted, users])))

    def give_back_cache(self) -> None:
        with torch.cuda.device(self.device):  # a new thread would start on the first card
            torch.cuda.empty_cache()


def card_of(device: torch.device) -> Card | None:
    return Card(device) if device.type == "cuda" else None
