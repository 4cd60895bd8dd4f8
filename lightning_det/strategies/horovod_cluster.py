"""Starts Horovod without tensor fusion, and tells Lightning this process's place in it."""

import importlib
import os
from functools import cache
from typing import TYPE_CHECKING, Any

from lightning_det.mode import FUSION, horovod_is_running
from lightning_det.trainer.namespaces import base_in_every_namespace

if TYPE_CHECKING:
    from pytorch_lightning.plugins.environments import ClusterEnvironment
else:
    ClusterEnvironment = base_in_every_namespace("plugins.environments.ClusterEnvironment")

_BUILD = "HOROVOD_WITH_PYTORCH=1 pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps horovod"


@cache
def horovod() -> Any:
    """`horovod.torch`, initialised. Fusion would add tensors in an order that depends on when they arrive."""
    try:
        module = importlib.import_module("horovod.torch")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"det_horovod needs Horovod ({error}). Install torch first, then: {_BUILD}"
        ) from error
    if not hasattr(module, "init"):
        raise ImportError(
            f"Horovod was built without its torch extension, which det_horovod needs. Rebuild it: {_BUILD}"
        )
    if horovod_is_running():
        raise RuntimeError(
            f"hvd.init() has already been called, so {FUSION}=0 can no longer take effect and runs would differ. "
            "Remove that call: det_horovod makes it when the Trainer is built."
        )
    os.environ[FUSION] = "0"
    os.environ["HOROVOD_AUTOTUNE"] = "0"  # it would switch fusion on again
    module.init()
    return module


class HorovodEnvironment(ClusterEnvironment):
    hides_scheduler = True  # it takes the place of SLURM's environment, whose requeue is still wanted

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("HOROVOD_GLOO_RENDEZVOUS_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("HOROVOD_GLOO_RENDEZVOUS_PORT", 0))

    @staticmethod
    def detect() -> bool:
        return "HOROVOD_RANK" in os.environ

    def world_size(self) -> int:
        return horovod().size()

    def global_rank(self) -> int:
        return horovod().rank()

    def local_rank(self) -> int:
        return horovod().local_rank()

    def node_rank(self) -> int:
        return horovod().cross_rank()

    def set_world_size(self, size: int) -> None:
        """Horovod's launcher has decided it."""

    def set_global_rank(self, rank: int) -> None:
        """Horovod's launcher has decided it."""
