"""The backward pass of ``ctc_loss``.

It needs the probability of finishing an alignment from each state. That is the probability of reaching the state when
time and targets are reversed, which PyTorch's forward kernel computes, deterministically.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_det.kernels.arithmetic import arithmetic_in_force
from lightning_det.kernels.host import on_host
from lightning_det.kernels.registry import replaces


@replaces("_ctc_loss_backward")
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    losses: Tensor,
    reaching: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor | None:
    if arithmetic_in_force() == 1:
        arguments = log_probs, targets, input_lengths, target_lengths, losses, reaching, blank, zero_infinity
        return None if grad.is_cpu else on_host(torch.ops.aten._ctc_loss_backward.default, grad, *arguments)
    (times, batch, _), longest, device = log_probs.shape, max(target_lengths), log_probs.device
    # One upload: each row's target length, its number, and its times and states from last to first.
    durations, counts = np.array([input_lengths, target_lengths])[:, :, None]
    mirrored = _mirrored(durations, times), _mirrored(2 * counts + 1, 2 * longest + 1)
    columns = [counts, np.arange(batch)[:, None], *mirrored]
    table = torch.from_numpy(np.concatenate(columns, 1)).to(device, non_blocking=True)
    lengths, rows, times_back, states_back = table.split_with_sizes([column.shape[1] for column in columns], 1)
    labels = _padded(targets.to(device), lengths, longest, blank)
    # A target's states are its labels, with a blank before, between and after them.
    states = labels.new_full((batch, 2 * longest + 1), blank)
    states[:, 1::2] = labels

    by_row = log_probs.transpose(0, 1)
    reversed_problem = by_row[rows, times_back].transpose(0, 1), states[rows, states_back[:, 1::2]]
    _, leaving = torch.ops.aten._ctc_loss.default(*reversed_problem, input_lengths, target_lengths, blank, False)
    leaving = leaving[rows[:, :, None], times_back[:, :, None], states_back[:, None]]

    # Both probabilities include the state's own label.
    classes = states[:, None].expand(-1, times, -1)
    emitted = by_row.gather(2, classes)
    visits = (reaching[:, :, : 2 * longest + 1] + leaving).add_(losses[:, None, None]).sub_(emitted).exp_()
    visits = visits.where((states_back >= 0)[:, None] & (emitted != -torch.inf), 0)
    result = by_row.exp().scatter_add_(2, classes, visits.neg_()).mul_(grad[:, None, None])
    counted = (times_back >= 0) & (losses[:, None] != torch.inf) if zero_infinity else times_back >= 0
    return result.masked_fill_(~counted[:, :, None], 0).transpose(0, 1).contiguous()


def _padded(targets: Tensor, lengths: Tensor, longest: int, blank: int) -> Tensor:
    """The targets as rows that end in blanks, whether they came as rows or end to end."""
    position = torch.arange(longest, device=targets.device)
    if targets.ndim == 1:
        targets = targets[(lengths.cumsum(0) - lengths + position).where(position < lengths, 0)]
    return targets[:, :longest].long().where(position < lengths, blank)


def _mirrored(lengths: np.ndarray, size: int) -> np.ndarray:
    """Each row counts down from its length less one. Beyond its length it is negative, and still a valid index."""
    return lengths - np.arange(1, size + 1)
