"""What a DeepSpeed engine keeps between steps and leaves out of its checkpoints."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning_det.ledger.partitions import inner_optimizer
from lightning_det.objects.in_place import refilled
from lightning_det.objects.plain import pack, unpack

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

# Where the optimizer of each stage holds an open accumulation window.
_WINDOWS = {
    2: ("micro_step_id", "all_grad_tensors"),
    3: ("micro_step_id", "_epilogue_ran_this_backward", "grad_partitions_flat_buffer"),
}


class DeepSpeedState:
    """The engine counts its windows from the start of the process, and lets them span epochs."""

    def __init__(self, trainer: "Trainer") -> None:
        self._strategy: Any = trainer.strategy

    def watch_gradients(self, take: Callable[[Any], None], closing: ExitStack) -> None:
        """A partition has its gradient only while it is stepped."""
        for inner in filter(None, map(inner_optimizer, self._strategy.optimizers)):
            closing.callback(inner.register_step_pre_hook(lambda stepped, *_: take(stepped)).remove)

    def _has_open_window(self) -> bool:
        engine = self._strategy.model
        return hasattr(engine, "micro_steps") and engine.micro_steps % self._window_size() > 0

    def _window_size(self) -> int:
        return self._strategy.model.gradient_accumulation_steps()

    def _window(self) -> dict[str, Any] | None:
        """None where this set-up or version of DeepSpeed keeps it elsewhere."""
        engine = self._strategy.model
        names = _WINDOWS.get(engine.zero_optimization_stage(), ())
        optimizer = engine.optimizer
        is_offloaded = any(getattr(optimizer, name, False) for name in ("cpu_offload", "offload_optimizer"))
        mixes_types = len(getattr(optimizer, "grad_partitions_flat_buffers", ())) > 1
        if not names or is_offloaded or mixes_types or not all(hasattr(optimizer, name) for name in names):
            return None
        return {name: getattr(optimizer, name) for name in names} if len(getattr(optimizer, names[-1])) else None

    @property
    def flaw(self) -> str | None:
        if self._has_open_window() and self._window() is None:
            return (
                f"it was saved inside DeepSpeed's window of {self._window_size()} batches, whose gradients only "
                "stages 2 and 3 give back, without offloading and with one dtype"
            )
        return None

    def state_dict(self) -> dict[str, Any] | None:
        if not hasattr(self._strategy.model, "micro_steps"):
            return None
        window = self._window() if self._has_open_window() else None
        return {"micro_steps": self._strategy.model.micro_steps, "window": pack(window or {})}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            engine = self._strategy.model
            engine.micro_steps = state["micro_steps"]
            for name, value in unpack(state["window"], self._strategy.root_device).items():
                setattr(engine.optimizer, name, refilled(getattr(engine.optimizer, name, None), value))
