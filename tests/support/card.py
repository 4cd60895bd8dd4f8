"""The host in the role of a GPU that all ranks share, so that all but the calls to CUDA runs on any machine."""

from dataclasses import dataclass

import torch

from lightning_det.strategies import taking_turns

GIB = 2**30


@dataclass
class HostCard:
    name: str = "host"
    needed_bytes: int = 0
    total_bytes: int = 80 * GIB
    device = torch.device("cpu")
    times_given_back: int = 0

    def __post_init__(self):
        torch.multiprocessing.set_sharing_strategy("file_system")  # its handles need no common parent, like CUDA's

    def finish_stream(self):
        pass

    def reserved_bytes(self):
        return self.needed_bytes

    def keep_blocks_whole(self, wanted):
        pass

    def give_back_cache(self):
        self.times_given_back += 1


def share_the_host(**options):
    """For a rank's own process, since it is never undone."""
    card = HostCard(**options)
    taking_turns.card_of = lambda device: card
    return card
