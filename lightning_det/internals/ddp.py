"""Makes what DDP does independent of the step at which the process started."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_det.namespaces import in_namespace_of
from lightning_det.summation import FixedOrderSum


def fix_order_of_sums(trainer: Any) -> FixedOrderSum | None:
    """Called before the first batch, since DDP takes only one hook and the user may register theirs until then."""
    strategy, model = trainer.strategy, trainer.strategy.model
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


def stateful_hook(trainer: Any) -> str | None:
    """The name of the state of one of PyTorch's own hooks, which count their steps and may carry errors forward."""
    states = [type(state) for _, state in getattr(trainer.strategy.model, "_comm_hooks", ())]
    return next((kind.__name__ for kind in states if kind.__module__.startswith("torch.distributed.algorithms")), None)


def capture_ddp(trainer: Any) -> dict[str, Any] | None:
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel):
        return None
    # The parameters that this accumulation window has used so far. DDP leaves the others' gradients unreduced.
    used = model.reducer._get_local_used_map().tolist() if model.find_unused_parameters else []
    return {"syncs_buffers": model.require_forward_param_sync, "used": "".join(map(str, used))}


def restore_ddp(trainer: Any, saved: dict[str, Any] | None) -> None:
    model = trainer.strategy.model
    if not (saved and isinstance(model, DistributedDataParallel)):
        return
    model.require_forward_param_sync = saved["syncs_buffers"]
    if model.find_unused_parameters and len(used := model.reducer._get_local_used_map()) == len(saved["used"]):
        used.copy_(torch.tensor(list(map(int, saved["used"]))))
