"""Makes what DDP does independent of the step at which the process started."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_det.ranks.summation import FixedOrderSum
from lightning_det.state.gradients import Gradients
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def fix_order_of_sums(trainer: "Trainer") -> FixedOrderSum | None:
    """Called before the first batch, since DDP takes only one hook and the user may register theirs until then."""
    strategy: Any = trainer.strategy
    model = strategy.model
    if not isinstance(model, DistributedDataParallel):
        return None
    if not _has_hook(model) and getattr(strategy, "_ddp_comm_hook", None):  # Lightning does this only on CUDA
        register = in_namespace_of(trainer, "overrides.distributed._register_ddp_comm_hook")
        register(model, strategy._ddp_comm_state, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper)
    if _has_hook(model) or model.gradient_as_bucket_view:
        # Here the layout still counts, in the hook's sum or in the gradients' alignment. So it is settled at once.
        model.reducer._push_all_rebuilt_params()
        model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    if _has_hook(model) or model.process_group.size() <= 2:  # a + b is b + a
        return None
    summation = FixedOrderSum(model.process_group, strategy.root_device, getattr(strategy, "_timeout", None))
    model.register_comm_hook(None, summation.hook)
    return summation


def _has_hook(model: DistributedDataParallel) -> bool:
    return bool(model._get_ddp_logging_data().get("comm_hook"))


def stateful_hook(trainer: "Trainer") -> str | None:
    """The name of the state of one of PyTorch's own hooks, which count their steps and may carry errors forward."""
    states = [type(state) for _, state in getattr(trainer.strategy.model, "_comm_hooks", ())]
    return next((kind.__name__ for kind in states if kind.__module__.startswith("torch.distributed.algorithms")), None)


def averages_models(trainer: "Trainer") -> bool:
    """Post-local SGD lets the replicas drift between its averages."""
    return getattr(trainer.strategy, "_model_averager", None) is not None


def synchronises_batch_norm(strategy: Any) -> bool:
    return strategy._layer_sync is not None


class DDPState:
    def __init__(self, trainer: "Trainer", gradients: Gradients) -> None:
        self._strategy, self._gradients = trainer.strategy, gradients
        self._reduced: list[torch.Tensor] = []

    def note_model(self) -> None:
        """Lists the parameters as DDP numbers them, before any hook freezes one."""
        if isinstance(model := self._strategy.model, DistributedDataParallel) and model.find_unused_parameters:
            self._reduced = model._build_params_for_reducer()[0]

    def state_dict(self) -> dict[str, Any] | None:
        model = self._strategy.model
        if not isinstance(model, DistributedDataParallel):
            return None
        return {"syncs_buffers": model.require_forward_param_sync}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Comes after the gradients' restore. DDP reduces only those that this accumulation window has used."""
        model = self._strategy.model
        if state and isinstance(model, DistributedDataParallel):
            model.require_forward_param_sync = state["syncs_buffers"]
            pending = set(map(id, self._gradients.unspent()))
            for number, parameter in enumerate(self._reduced):
                if id(parameter) in pending:
                    model.reducer._autograd_hook(number)
