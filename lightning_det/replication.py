"""Which tensors the ranks of a run hold equal copies of."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_det.ledger.tensors import Tensors, local_optimizer
from lightning_det.namespaces import in_every_namespace

_SHARDING = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAStrategy")


def is_sharded(trainer: Any) -> bool:
    return any(isinstance(trainer.strategy, in_every_namespace(f"strategies.{name}")) for name in _SHARDING)


def saved_once(trainer: Any) -> tuple[str, ...]:
    """The kinds of which Lightning's checkpoint holds one rank's values only."""
    if is_sharded(trainer):
        return ("buffer",)
    optimizers_are_sharded = any(local_optimizer(optimizer) is not optimizer for optimizer in trainer.optimizers)
    return ("buffer", "param") if optimizers_are_sharded else ("buffer", "param", "optimizer")


def replicated_parameters(trainer: Any, tensors: Tensors) -> set[str]:
    """Leaves out shards, and parameters that differ by design."""
    strategy = trainer.strategy
    if is_sharded(trainer) or getattr(strategy, "_model_averager", None):
        return set()
    modules = tensors.modules().values()
    # A lookup renormalises only the rows that this rank asked for.
    exempt = [item.weight for item in modules if isinstance(item, nn.Embedding | nn.EmbeddingBag) and item.max_norm]
    if isinstance(strategy.model, DistributedDataParallel):
        ignored = strategy.model.parameters_to_ignore
        exempt += [parameter for name, parameter in trainer.lightning_module.named_parameters() if name in ignored]
    exempt_ids = set(map(id, exempt))
    named = zip(*tensors.parameters(), strict=True)
    return {name for name, item in named if id(item) not in exempt_ids and not hasattr(item, "placements")}
