"""Makes SIGTERM and SLURM's requeue signal take effect between steps, on all ranks at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.core.messages import Messages
from lightning_det.ranks.group import Ranks
from lightning_det.trainer.internals.patches import Mixin
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class DeferringSignalConnector(Mixin):
    _det: "Preemption"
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
        self._det.requeue_signal = signum

    def _det_requeue(self, signum: int) -> None:
        super()._slurm_sigusr_handler_fn(signum, None)


class Preemption:
    def __init__(self, trainer: "Trainer", ranks: Ranks, steps_after_stop: int, messages: Messages) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._exception = in_namespace_of(trainer, "utilities.exceptions.SIGTERMException")
        self._connector: Any = trainer._signal_connector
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
        trainer, connector = self._trainer, self._connector
        terminate, requeue = trainer.received_sigterm, self.requeue_signal
        if self._ranks.size > 1:
            terminating, signalled, total = self._ranks.total([terminate, bool(requeue), requeue])
            terminate, requeue = bool(terminating), signalled and total // signalled
        if requeue:
            self.requeue_signal = 0
            connector._det_requeue(requeue)
        if terminate:
            connector.received_sigterm = self.stopped_all_ranks = True
            raise self._exception
