"""Gives the sums of `torch.distributed` an order that depends on the number of ranks alone.

`strategy.reduce`, `self.log(sync_dist=True)`, and the backward passes of `all_gather` and `SyncBatchNorm` all end in
these two functions. Each backend would add in an order of its own, and NCCL in one for each topology.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, distributed_c10d

from lightning_det.kernels import arithmetic_in_force
from lightning_det.ranks.summation import reduce_in_slices, sum_of_rows


def _is_ours(tensor: Tensor, op: Any, group: Any, async_op: bool) -> bool:
    """Integers and two summands give one result in any order. The compiler and waiting callers need the backend's."""
    if async_op or torch.compiler.is_compiling() or arithmetic_in_force() == 1:
        return False
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_sum = op == ReduceOp.SUM or op == ReduceOp.AVG
    return is_plain and is_sum and tensor.is_floating_point() and dist.get_world_size(group) > 2


def all_reduce(tensor: Tensor, op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    if not _is_ours(tensor, op, group, async_op):
        return distributed_c10d.all_reduce(tensor, op, group, async_op)
    with _unseen_by_autograd(tensor) as target:
        values = target.contiguous()
        reduce_in_slices(values.view(-1), group or dist.group.WORLD, sum_of_rows, values.new_empty)
        target.copy_(_finished(values, op, group))
    return None


def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: Any = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    """Adds as `all_gather`'s backward pass does on the backends where it has no use for this function."""
    if not _is_ours(output, op, group, async_op) or len({item.shape for item in input_list}) > 1:
        return distributed_c10d.reduce_scatter(output, input_list, op, group, async_op)
    with _unseen_by_autograd(output) as target:
        sent = torch.stack([item.detach() for item in input_list])
        dist.all_to_all_single(rows := torch.empty_like(sent), sent, group=group)
        target.copy_(_finished(rows.sum(0, dtype=rows.dtype), op, group).view_as(target))
    return None


def _finished(total: Tensor, op: Any, group: Any) -> Tensor:
    """Rounds twice, as Lightning does where it divides by itself."""
    return total.div_(dist.get_world_size(group)) if op == ReduceOp.AVG else total


@contextmanager
def _unseen_by_autograd(tensor: Tensor) -> Iterator[Tensor]:
    """A backend writes its result without counting a new version, so a backward pass may still use the tensor."""
    with torch.inference_mode(tensor.is_inference()):
        yield tensor.data


@contextmanager
def sums_in_fixed_order() -> Iterator[None]:
    """A function that someone else has wrapped stays theirs."""
    ours = {function.__name__: function for function in (all_reduce, reduce_scatter)}
    stock = {name: getattr(distributed_c10d, name) for name in ours}
    vars(dist).update({name: ours[name] for name in ours if getattr(dist, name) is stock[name]})
    try:
        yield
    finally:
        vars(dist).update({name: stock[name] for name in ours if getattr(dist, name) is ours[name]})
