"""Sketches the output of each module as it runs, and notes the line that made it."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from lightning_det.diagnose.golden.sketch import Sketch, sketch_of
from lightning_det.diagnose.golden.trial import output_name
from lightning_det.diagnose.inside.faults import as_own_work
from lightning_det.diagnose.job import Job
from lightning_det.objects.owners import owner_of

# A module's later calls in a batch count as one, as do a call's later tensors, or a recurrent cell would fill the file.
_KEPT_APART = 4
_TF32_EPSILON = 2**-10

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Outputs:
    """Uses global hooks, since a script may copy or pickle its modules. Compiled code is left as it is, and unseen."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.epsilon = 0.0  # of the coarsest type that a module has computed in
        self.sketches: dict[str, list[Sketch]] = {}
        self.sources: dict[str, list[str | None]] = {}
        self._job = job
        self._device = device
        self._names: dict[int, str] = {}
        self._has_convolutions = False
        self._calls = Counter[str]()
        self._frames: dict[int, FrameType] = {}
        self._awaited: tuple[int, CodeType | None] = 0, None
        self._hooks = ExitStack()
        self._tracker = ModuleTracker()
        self._note_precision: Callable[[], None] = torch.compiler.assume_constant_result(
            lambda: self._take_precision()  # the compiler calls this as it traces
        )
        # The hooks stay for the whole run, since each new one would make compiled code compile again.
        self._hooks.enter_context(register_module_forward_pre_hook(self._before))
        self._hooks.enter_context(register_module_forward_hook(self._after))

    def watch(self, modules: dict[str, nn.Module]) -> None:
        """A `Sequential` only repeats its last layer's output, and comes and goes as layers are regrouped."""
        named = modules.items()
        self._names = {id(module): prefix.rstrip(".") for prefix, module in named if type(module) is not nn.Sequential}
        self._has_convolutions = any(isinstance(module, _CONVOLUTIONS) for module in modules.values())

    def stop(self) -> None:
        self._names = {}
        self._frames.clear()

    def close(self) -> None:
        self._hooks.close()

    def begin_batch(self) -> None:
        self._calls.clear()

    def _take_precision(self) -> None:
        if not self._names:
            return
        if torch.is_autocast_enabled(self._device.type):
            self.epsilon = max(self.epsilon, torch.finfo(torch.get_autocast_dtype(self._device.type)).eps)
        backends: Any = torch.backends
        is_tf32 = backends.cuda.matmul.fp32_precision == "tf32"
        is_tf32 |= self._has_convolutions and backends.cudnn.conv.fp32_precision == "tf32"
        if self._device.type == "cuda" and is_tf32:
            self.epsilon = max(self.epsilon, _TF32_EPSILON)

    def _is_watched(self, module: nn.Module) -> bool:
        """Activation checkpointing calls a module again in the backward pass."""
        return not torch.compiler.is_compiling() and id(module) in self._names and not self._tracker.is_bw

    def _before(self, module: nn.Module, inputs: Any) -> None:
        """While compiling, this must not look at the module, or it would be compiled again for each class."""
        self._note_precision()
        if self._is_watched(module):
            self._await_forward(module)

    @torch.compiler.disable
    def _await_forward(self, module: nn.Module) -> None:
        """The frame of `forward`, below its decorators, will tell which line returned."""
        if sys.getprofile() in (None, self._profile):
            self._awaited = id(module), getattr(inspect.unwrap(module.forward), "__code__", None)
            sys.setprofile(self._profile)

    def _profile(self, frame: FrameType, event: str, argument: Any) -> None:
        module, code = self._awaited
        if frame.f_code is code:
            sys.setprofile(None)
            self._frames[module] = frame

    def _after(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._is_watched(module):
            self._take(module, output)

    @torch.compiler.disable
    @as_own_work
    def _take(self, module: nn.Module, output: Any) -> None:
        if sys.getprofile() == self._profile:  # TorchScript and compiled code run no such frame
            sys.setprofile(None)
        returned = self._frames.pop(id(module), None)
        tensors = [item for item in tree_leaves(output) if isinstance(item, torch.Tensor) and not item.is_meta]
        name = self._names[id(module)]
        self._calls[name] += 1
        for number, tensor in enumerate(tensors, 1):
            place = output_name(name, min(self._calls[name], _KEPT_APART), min(number, _KEPT_APART))
            # Calls that count as one stand where the last of them was made.
            take = self.sketches.pop if self._calls[name] > _KEPT_APART else self.sketches.get
            self.sketches[place] = [*take(place, []), sketch_of(tensor)]
            if place not in self.sources:
                self.sources[place] = [type(module).__name__, _line_of(returned)]


def _line_of(returned: FrameType | None) -> str | None:
    """The line at which `forward` returned, or for one of PyTorch's modules the nearest line that led to its call."""
    frames = [returned] if returned else []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames.append(frame)
        frame = frame.f_back
    for frame in frames:
        file = frame.f_code.co_filename
        if owner_of(str(frame.f_globals.get("__name__")), file) in ("user", "library"):
            return f"{os.path.abspath(file)}:{frame.f_lineno}"
    return None
