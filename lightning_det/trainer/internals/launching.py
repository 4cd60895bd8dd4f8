"""What a DDP strategy needs of Lightning's private parts to run another number of processes than it has devices."""

from fractions import Fraction
from typing import TYPE_CHECKING, Any

from lightning_det.trainer.namespaces import in_every_namespace

if TYPE_CHECKING:
    DDPStrategy = Any
else:
    DDPStrategy = object


class UnevenNodes(DDPStrategy):
    """Lightning takes the world for the product of nodes and processes, as if each node had equally many."""

    def _place(self, rank: int, world_size: int) -> None:
        self.cluster_environment.set_global_rank(rank)
        self.cluster_environment.set_world_size(world_size)
        for rank_zero_only in in_every_namespace("utilities.rank_zero_only", "strategies.ddp.utils_rank_zero_only"):
            rank_zero_only.rank = self.global_rank

    def _prefer_backend(self, name: str) -> None:
        self._process_group_backend: str | None = self._process_group_backend or name

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self.ranks and hasattr(self.launcher, "num_nodes") and self.ranks % self.num_nodes:
            self.launcher.num_nodes = Fraction(self.ranks, self.num_processes)  # for the product, WORLD_SIZE
