"""A Trainer, as the core sees it: what is trained, what Lightning saves by itself, and what the run runs on."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_det.core.host import Host
from lightning_det.core.phrases import Phrases
from lightning_det.core.replicas import replicated_among
from lightning_det.hashing import fingerprint
from lightning_det.ledger import environment
from lightning_det.ledger.tensors import Tensors
from lightning_det.objects.baseline import Change
from lightning_det.objects.holders import PublicNumbers
from lightning_det.objects.members import attributes_of
from lightning_det.ranks.ddp import SumHook
from lightning_det.state.pruning import is_masked_weight
from lightning_det.trainer.deepspeed import DeepSpeedState
from lightning_det.trainer.internals import ddp, roots
from lightning_det.trainer.internals.logged import logged_names
from lightning_det.trainer.internals.position import FitPosition, broadcasts_sigterm
from lightning_det.trainer.listeners import named_callbacks, users_objects
from lightning_det.trainer.namespaces import in_namespace_of, is_a
from lightning_det.trainer.ranks import ranks_of
from lightning_det.trainer.requests import SEED_VARIABLE
from lightning_det.trainer.stored import weights_in

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_SHARDING = ("strategies.FSDPStrategy", "strategies.ModelParallelStrategy", "strategies.DeepSpeedStrategy")


class TrainerHost(Host):
    phrases = Phrases("Deterministic({})", "a hook", "Call seed_everything(...)", has_commands=True)

    def __init__(self, trainer: "Trainer", position: FitPosition) -> None:
        super().__init__(trainer.lightning_module, trainer.strategy.root_device, ranks_of(trainer), position)
        self.is_sharded = is_a(trainer.strategy, *_SHARDING)
        self.deepspeed = DeepSpeedState(trainer) if is_a(trainer.strategy, "strategies.DeepSpeedStrategy") else None
        # Where Lightning asks the ranks about SIGTERM in every step, our question takes that collective's place.
        self.asks_for_stops_in_every_step = broadcasts_sigterm(trainer)
        self._trainer = trainer
        self._settings = PublicNumbers(trainer)

    def optimizers(self) -> list[Any]:
        return self._trainer.optimizers

    def ddp_models(self) -> list[DistributedDataParallel]:
        model = self._trainer.strategy.model
        return [model] if isinstance(model, DistributedDataParallel) else []

    def name_of_ddp(self, number: int) -> str:
        return "ddp"

    def fix_order_of_sums(self, model: DistributedDataParallel) -> SumHook | None:
        return ddp.fix_order_of_sums(self._trainer, model)

    def other_models(self) -> dict[str, int]:
        """The models that callbacks hold. Lightning saves rank 0's callbacks alone, so other ranks have none."""
        if not self._trainer.is_global_zero:
            return {}
        trained = set(map(id, self.model.parameters()))
        digests = {}
        for name, callback in named_callbacks(self._trainer).items():
            for attribute, value in attributes_of(callback).items():
                parameters = value.parameters() if isinstance(value, nn.Module) else ()
                if own := [parameter for parameter in parameters if id(parameter) not in trained]:
                    digests[f"{name}.{attribute}"] = fingerprint(own)
        return digests

    def replicated_parameters(self, tensors: Tensors) -> set[str]:
        """Every strategy keeps replicas equal, unless it shards them or averages them only now and then."""
        if self.is_sharded or ddp.averages_models(self._trainer):
            return set()
        ignored = {name for model in self.ddp_models() for name in model.parameters_to_ignore}
        named = self.model.named_parameters() if ignored else ()
        return replicated_among(tensors, {id(parameter) for name, parameter in named if name in ignored})

    def roots(self) -> dict[str, Any]:
        return roots.roots_of(self._trainer) | {"trainer": self._settings}

    def rng_holders(self) -> dict[str, Any]:
        return users_objects(self._trainer) | {"optimizers": self.optimizers()}

    def metric_holders(self) -> dict[str, Any]:
        return users_objects(self._trainer)

    def is_own_change(self, change: Change) -> bool:
        return roots.is_lightnings_change(change) or is_masked_weight(change)

    def saves_root(self, name: str) -> bool:
        return not roots.is_loader(name)

    def saved_whole(self) -> list[Any]:
        return roots.torchs_schedulers(self._trainer)

    def logged_names(self) -> set[str]:
        return logged_names(self._trainer)

    def saved_once(self, tensors: Tensors) -> tuple[str, ...]:
        return ("buffer",) if self.is_sharded else self._saved_once_without_shards()

    def saves_from_any_rank(self) -> bool:
        return self.is_sharded

    def stored_weights(self, checkpoint: Any) -> dict[str, Any]:
        return weights_in(checkpoint) if self._trainer.is_global_zero and not self.is_sharded else {}

    def flaw(self) -> str | None:
        return self.deepspeed.flaw if self.deepspeed else None

    def has_failed(self) -> bool:
        return self._trainer.interrupted

    def declared_seed(self) -> int | None:
        return int(os.environ[SEED_VARIABLE]) if SEED_VARIABLE in os.environ else None

    def data_rank(self) -> int:
        return (self._trainer.distributed_sampler_kwargs or {}).get("rank", 0)

    def environment(self) -> dict[str, Any]:
        trainer = self._trainer
        is_fixed = ddp.has_fixed_order(trainer)
        backend = environment.describe_backend(trainer.num_nodes, trainer.num_devices, has_fixed_order=is_fixed)
        return backend | {"lightning": in_namespace_of(trainer, "__version__"), "precision": trainer.precision}

    def default_ledger_root(self) -> str:
        return self._trainer.default_root_dir

    def inform(self, text: str) -> None:
        in_namespace_of(self._trainer, "utilities.rank_zero_info")(text)

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Past the trainer, so that neither `callback_metrics` nor `logged_metrics` gets them."""
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step=self._trainer.global_step)
            logger.save()
