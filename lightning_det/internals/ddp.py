"""Makes DDP's gradients independent of the step at which the process started."""

from typing import Any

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
