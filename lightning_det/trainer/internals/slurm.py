"""Lightning's SLURM requeue, in its two halves, and for strategies that Lightning does not give it to."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_det.objects.shadowing import shadowed
from lightning_det.trainer.internals.patches import do_nothing
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def save_for_requeue(trainer: "Trainer") -> None:
    """The first half of Lightning's handler."""
    for logger in trainer.loggers:
        logger.finalize("finished")
    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))


def request_requeue(trainer: "Trainer", signum: int) -> None:
    """The second half. Another checkpoint would be the one that the requeued job finds, and no step follows that."""
    connector: Any = trainer._signal_connector
    with shadowed(trainer, save_checkpoint=do_nothing):
        connector._slurm_sigusr_handler_fn(signum, None)


@contextmanager
def slurm_in_view(trainer: "Trainer") -> Iterator[None]:
    """Lightning requeues only where SLURM is the cluster environment, and Horovod needs that place for its ranks."""
    connector = trainer._accelerator_connector
    slurm = in_namespace_of(trainer, "plugins.environments.SLURMEnvironment")
    if not (getattr(connector.cluster_environment, "hides_scheduler", False) and slurm.detect()):
        yield
        return
    environment: Any = connector._cluster_environment_flag
    if not isinstance(environment, slurm):
        environment = object.__new__(slurm)  # its constructor checks task counts that Horovod does not use
        environment.auto_requeue = True
        environment.requeue_signal = signal.SIGUSR1
    # horovodrun survives the signal only by ignoring it, and Lightning takes the inherited SIG_IGN for a handler.
    with (
        shadowed(connector, cluster_environment=environment),
        shadowed(trainer._signal_connector, _has_already_handler=_is_handled),
    ):
        yield


def _is_handled(number: int) -> bool:
    return callable(signal.getsignal(number))
