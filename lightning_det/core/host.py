"""What a `Run` asks of the training loop that drives it. The defaults suit a plain PyTorch loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_det.core.entry import Snapshot
from lightning_det.core.phrases import Phrases
from lightning_det.core.replicas import replicated_among
from lightning_det.data.loader import TRAIN
from lightning_det.ledger import environment
from lightning_det.ledger.record import When
from lightning_det.ledger.tensors import Tensors, local_optimizer
from lightning_det.objects.baseline import Change
from lightning_det.objects.owners import is_from
from lightning_det.objects.rngs import Rngs
from lightning_det.ranks import ddp
from lightning_det.ranks.group import Ranks
from lightning_det.state.stateful import Point


class Position(ABC):
    """Where the host's loop stands. It is saved as the component "position", which the core never looks into."""

    @property
    @abstractmethod
    def batches(self) -> int:
        """The training batches begun since the start of the run."""

    @abstractmethod
    def when(self, batch: int, moment: int) -> When:
        """The host's counters, for a record of that batch."""

    @abstractmethod
    def go_to(self, position: Any) -> bool:
        """Sets the counters ahead of the restore, and tells whether steps are left from there."""

    @abstractmethod
    def state_at(self, point: Any) -> Any: ...

    @abstractmethod
    def load_state_dict(self, state: Any) -> None: ...

    def present(self) -> Point:
        """The point at which the loop stands now."""
        return Point()

    def end(self) -> Point:
        """The point after the run's last hook."""
        return self.present()

    def is_in_pass(self) -> bool:
        """False where a resume may restore the user's state before it is given the loaders."""
        return True

    def rescale(self, saved: Snapshot, ratio: float) -> Snapshot:
        """After a change of world size, the same share of the epoch is another number of batches."""
        return saved


class Host(ABC):
    """A framework, as the core sees it: what is trained, whose objects hold state, and what the framework saves."""

    phrases: Phrases
    training_slot: str | int = TRAIN  # that of the main training loader
    asks_for_stops_in_every_step = False  # otherwise the ranks ask one another about once a second

    def __init__(self, model: nn.Module, device: torch.device, ranks: Ranks, position: Position) -> None:
        self.model = model
        self.device = device
        self.ranks = ranks
        self.position = position

    # What is trained.

    @abstractmethod
    def optimizers(self) -> list[Any]: ...

    def ddp_models(self) -> Sequence[DistributedDataParallel]:
        return ()

    def name_of_ddp(self, number: int) -> str:
        """The name of that DDP model's component."""
        return f"ddp {number}"

    def fix_order_of_sums(self, model: DistributedDataParallel) -> ddp.SumHook | None:
        return ddp.fix_order_of_sums(model, self.device)

    def other_models(self) -> dict[str, int]:
        """Digests of models beside the trained one, such as averaged weights. No step's record covers them."""
        return {}

    def replicated_parameters(self, tensors: Tensors) -> set[str]:
        """The names of the parameters that all ranks must hold equal copies of. Only DDP is known to ensure that."""
        summed = {
            id(parameter)
            for model in self.ddp_models()
            for name, parameter in model.module.named_parameters()
            if name not in model.parameters_to_ignore
        }
        return replicated_among(tensors, set(map(id, tensors.parameters()[1])) - summed)

    # The user's objects, by the names with which `track` and `ignore` may start. The model's name is "".

    @abstractmethod
    def roots(self) -> dict[str, Any]: ...

    def rng_holders(self) -> dict[str, Any]:
        """The objects whose rngs the model's side draws from. Their names enter the keys."""
        return {"": self.model, "optimizers": self.optimizers()}

    def rngs_of_other_data(self) -> Rngs:
        """The rngs of training loaders that the run has not been given yet."""
        return {}

    def metric_holders(self) -> dict[str, Any]:
        return {"": self.model}

    def is_own_change(self, change: Change) -> bool:
        """Whether the framework, and not the user, has made this change to one of the roots."""
        return False

    # How the framework saves.

    def saves_root(self, name: str) -> bool:
        """Whether it saves that root's `state_dict`."""
        return True

    def saved_whole(self) -> list[Any]:
        """The objects of which it saves every attribute."""
        return []

    def logged_names(self) -> Container[str]:
        """The names of the metrics that its checkpoint holds. The user's own tables may have them as keys."""
        return ()

    def saved_once(self, tensors: Tensors) -> tuple[str, ...]:
        """The kinds of tensor of which its checkpoint holds one rank's values only."""
        has_dtensors = any(hasattr(parameter, "placements") for parameter in tensors.parameters()[1])
        has_fsdp = any(is_from(("torch",), "FullyShardedDataParallel", item) for item in tensors.modules().values())
        if has_dtensors or has_fsdp:
            return ("buffer",)
        return self._saved_once_without_shards()

    def _saved_once_without_shards(self) -> tuple[str, ...]:
        is_zero = any(local_optimizer(optimizer) is not optimizer for optimizer in self.optimizers())
        return ("buffer", "param") if is_zero else ("buffer", "param", "optimizer")

    def saves_from_any_rank(self) -> bool:
        """Whether such a tensor may come from another rank than 0, as under `torch.distributed.checkpoint`."""
        return True

    def stored_weights(self, checkpoint: Any) -> dict[str, Any]:
        """This rank's parameters and buffers as the file has them, to tell an altered file from a wrong load."""
        return {}

    def flaw(self) -> str | None:
        """Why a checkpoint that is saved now cannot be exact."""
        return None

    def has_failed(self) -> bool:
        """Whether an exception has ended the loop on this rank."""
        return False

    # What it runs on.

    def declared_seed(self) -> int | None:
        """What the framework's function for seeding was last given."""
        return None

    def data_rank(self) -> int:
        """Equal on ranks that read the same data, as tensor-parallel peers do."""
        return self.ranks.rank

    def environment(self) -> dict[str, Any]:
        """The framework's settings that change bits. torchrun tells the layout of the ranks in these variables."""
        nodes, local_ranks = (os.environ.get(name) for name in ("GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        return environment.describe_backend(
            int(nodes) if nodes else None, int(local_ranks) if local_ranks else None, has_fixed_order=False
        )

    def default_ledger_root(self) -> str | None:
        """The folder for the ledger's own, if the framework has one."""
        return None

    def inform(self, text: str) -> None:
        print(text)

    def log_metrics(self, metrics: dict[str, float]) -> None:  # noqa: B027
        """Hands them to the framework's loggers, if it has any. Called on all ranks."""
