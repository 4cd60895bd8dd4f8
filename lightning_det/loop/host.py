"""A hand-written loop, as the core sees it. The core never sees its checkpoint."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_det.core.host import Host
from lightning_det.core.phrases import Phrases
from lightning_det.loop.position import LoopPosition
from lightning_det.loop.trained import Trained
from lightning_det.loop.variables import Variables
from lightning_det.objects.rngs import Rngs
from lightning_det.ranks.group import Ranks


class LoopHost(Host):
    phrases = Phrases(
        "DeterministicLoop(..., {})",
        "the script",
        "Seed torch, NumPy and random",
        on_loading="Perhaps a model, an optimizer or a scheduler was not restored. "
        "Save and load the model, each optimizer and each scheduler together with the loop.",
        on_data="It may also depend on a global, or on a variable that the script assigns anew and does not track.",
    )
    training_slot = 0
    position: LoopPosition

    def __init__(self, trained: Trained, variables: Variables, ranks: Ranks, position: LoopPosition) -> None:
        super().__init__(trained.model, trained.device, ranks, position)
        self.was_interrupted = False
        self._optimizers = {f"optimizer_{number}": item for number, item in enumerate(trained.optimizers)}
        self._trained = trained
        self.variables = variables
        self._ddp_models = trained.find_ddp_models() if ranks.size > 1 else []

    def optimizers(self) -> list[Any]:
        return self._trained.optimizers

    def ddp_models(self) -> list[DistributedDataParallel]:
        return self._ddp_models

    def roots(self) -> dict[str, Any]:
        return {"": self.model, **self._optimizers, **self.variables.objects(), **self.variables.tracked.values()}

    def rngs_of_other_data(self) -> Rngs:
        return self.variables.rngs_of_data()

    def metric_holders(self) -> dict[str, Any]:
        return {"": self.model, **self.variables.metrics()}

    def saves_root(self, name: str) -> bool:
        return name == "" or name in self._optimizers

    def has_failed(self) -> bool:
        return self.was_interrupted
