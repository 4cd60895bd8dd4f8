"""The environment variables, torch flags and kernels that make PyTorch repeat itself.

`CUBLAS_WORKSPACE_CONFIG` is not among them. PyTorch gives each stream a workspace of its own, so cuBLAS repeats without
it. And torch 2.11 parses it in every matrix product, which takes the host several times as long as the launch.
"""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
import torch.utils.deterministic

from lightning_det.kernels import Switches, explain_refusal
from lightning_det.torch_internals.dynamic_shapes import dynamic_shapes

FUSION = "HOROVOD_FUSION_THRESHOLD"
# FlashAttention in transformers reads this variable, and not PyTorch's flag.
FLASH_ATTENTION = "FLASH_ATTENTION_DETERMINISTIC"
_VECTOR_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


@dataclass(frozen=True)
class Mode:
    warn_only: bool = False
    fill_uninitialized_memory: bool = False
    kernels: bool = True
    portable_dropout: bool = False

    def apply(self) -> None:
        _warn_if_too_late()
        os.environ[FUSION] = "0"
        os.environ[FLASH_ATTENTION] = "1"
        _Flags(True, self.warn_only, self.fill_uninitialized_memory, True, False).write()
        Switches(self.kernels, self.portable_dropout).write()
        dynamic_shapes.switch(True)
        _warm_up_mkl()

    def overridden_flags(self) -> list[tuple[str, str]]:
        """What `apply` would now switch against somebody's wish, each with the Trainer's argument for that wish."""
        flags = _Flags.read()
        found = [("torch.backends.cudnn.benchmark off", "benchmark=True")] if flags.benchmark else []
        if not flags.cudnn:  # no set-up is in place, as in a spawned process, so the other flags are PyTorch's defaults
            return found
        if not flags.algorithms:
            found.append(("torch.use_deterministic_algorithms on", "deterministic=False"))
        elif flags.warn_only and not self.warn_only:
            found.append(("warn_only off", 'deterministic="warn"'))
        elif self.warn_only and not flags.warn_only:
            found.append(("warn_only on", "deterministic=True"))
        return found


@dataclass(frozen=True)
class _Flags:
    algorithms: bool
    warn_only: bool
    fill_memory: bool
    cudnn: bool
    benchmark: bool

    @classmethod
    def read(cls) -> "_Flags":
        return cls(
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.benchmark,
        )

    def write(self) -> None:
        torch.use_deterministic_algorithms(self.algorithms, warn_only=self.warn_only)
        torch.utils.deterministic.fill_uninitialized_memory = self.fill_memory  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic = self.cudnn
        torch.backends.cudnn.benchmark = self.benchmark


@cache
def _warm_up_mkl() -> None:
    """Calls each function on one thread. In a first call on several threads, MKL may give one a less exact kernel."""
    for dtype in (torch.float32, torch.float64):
        one_element = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _VECTOR_FUNCTIONS.split():
            getattr(one_element, name)()


def refuse_xla(device: torch.device) -> None:
    if device.type == "xla":
        raise RuntimeError(
            "lightning_det does not support XLA devices such as TPUs: it cannot save their generators, and each "
            "fingerprint would force a compilation. Train on a CPU or a GPU, or take lightning_det out of this run."
        )


def horovod_is_running() -> bool:
    horovod = sys.modules.get("horovod.torch")
    return hasattr(horovod, "is_initialized") and horovod.is_initialized()  # type: ignore[union-attr]


def _warn_if_too_late() -> None:
    if horovod_is_running() and os.environ.get(FUSION) != "0":
        warnings.warn(
            f"lightning_det: hvd.init() has already read {FUSION}, so setting it now comes too late. "
            f"Apply the deterministic set-up before hvd.init(), or export {FUSION}=0.",
            stacklevel=4,
        )


@contextmanager
def deterministic_mode(
    *,
    warn_only: bool = False,
    fill_uninitialized_memory: bool = False,
    kernels: bool = True,
    portable_dropout: bool = False,
) -> Iterator[None]:
    """Applies the set-up of `Deterministic()` to plain PyTorch or Fabric code, and undoes it on exit."""
    flags = _Flags.read()
    switches = Switches.read()
    shapes_were_on = dynamic_shapes.is_on
    variables = {name: os.environ.get(name) for name in (FUSION, FLASH_ATTENTION)}
    try:
        Mode(warn_only, fill_uninitialized_memory, kernels, portable_dropout).apply()
        yield
    except RuntimeError as error:
        explain_refusal(error)
        raise
    finally:
        dynamic_shapes.switch(shapes_were_on)
        switches.write()
        flags.write()
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
