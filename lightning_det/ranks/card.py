"""What ranks that share a GPU need to know of it."""

import torch


class Card:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device, self.total_bytes = device, properties.total_memory
        self.name = f"{properties.uuid} as {device}"

    def finish_stream(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def give_back_cache(self) -> None:
        with torch.cuda.device(self.device):  # a new thread would start on the first card
            torch.cuda.empty_cache()


def card_of(device: torch.device) -> Card | None:
    return Card(device) if device.type == "cuda" else None
