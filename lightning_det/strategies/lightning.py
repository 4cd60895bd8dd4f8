"""The strategy classes for `lightning.pytorch`. They take the arguments of Lightning's own."""

from lightning.pytorch import strategies

from lightning_det.strategies.fixed_ranks import FixedRanks
from lightning_det.strategies.horovod import Horovod
from lightning_det.strategies.mixin import DeterministicMixin
from lightning_det.strategies.registry import register

__all__ = ["DeterministicDDPStrategy", "DeterministicFSDPStrategy", "DeterministicHorovodStrategy"]


class DeterministicDDPStrategy(DeterministicMixin, FixedRanks, strategies.DDPStrategy):
    """DDP that resumes bit for bit. With `ranks=R`, the run has R ranks on however many devices it is given."""


class DeterministicFSDPStrategy(DeterministicMixin, strategies.FSDPStrategy):
    """FSDP that resumes bit for bit."""


class DeterministicHorovodStrategy(DeterministicMixin, Horovod, strategies.ParallelStrategy):
    """Data-parallel training on Horovod that resumes bit for bit."""


register(
    strategies.StrategyRegistry,
    ddp=DeterministicDDPStrategy,
    fsdp=DeterministicFSDPStrategy,
    horovod=DeterministicHorovodStrategy,
)
