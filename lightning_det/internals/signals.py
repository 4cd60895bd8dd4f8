"""Makes SIGTERM and SLURM's requeue signal take effect between steps, on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_det.internals.patches import Mixin
from lightning_det.namespaces import in_namespace_of
from lightning_det.ranks import Ranks


class DeferringSignalConnector(Mixin):
    received_sigterm: bool

    def _sigterm_notifier_fn(self, signum: int, frame: Any) -> None:
        if self.trainer.world_size == 1:
            super()._sigterm_notifier_fn(signum, frame)
            return
        # Lightning's handler broadcasts here, in the middle of whichever collective the signal interrupted.
        if not self.received_sigterm and self.trainer.strategy.launcher is not None:
            self.trainer.strategy.launcher.kill(signum)
        self.received_sigterm = True

    def _slurm_sigusr_handler_fn(self, signum: int, frame: Any) -> None:
        self._det.preemption.requeue_signal = signum

    def requeue(self, signum: int) -> None:
        super()._slurm_sigusr_handler_fn(signum, None)


class Preemption:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._exception = in_namespace_of(trainer, "utilities.exceptions.SIGTERMException")
        self.requeue_signal = 0
        self.stopped_all_ranks = False
        # Where Lightning asks the ranks about SIGTERM in every step, this takes that collective's place.
        replaces_lightnings = hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")
        self.asks_in_every_step = ranks.size == 1 or (replaces_lightnings and torch.distributed.is_initialized())

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Around Lightning's methods that end by acting on this rank's signal alone."""
        try:
            yield
        except self._exception:
            if self.stopped_all_ranks or not self._trainer.received_sigterm:
                raise

    def act(self) -> None:
        """Called on all ranks at the same boundary."""
        trainer = self._trainer
        terminate, requeue = trainer.received_sigterm, self.requeue_signal
        if self._ranks.size > 1:
            flags = torch.tensor([terminate, bool(requeue), requeue], device=trainer.strategy.root_device)
            if torch.distributed.is_initialized():  # the strategy's `reduce` would add a barrier
                torch.distributed.all_reduce(flags)
            else:
                flags = trainer.strategy.reduce(flags, reduce_op="sum")
            terminate, signalled, total = flags.tolist()
            requeue = signalled and total // signalled
        if requeue:
            self.requeue_signal = 0
            trainer._signal_connector.requeue(requeue)
        if terminate:
            trainer._signal_connector.received_sigterm = self.stopped_all_ranks = True
            raise self._exception
