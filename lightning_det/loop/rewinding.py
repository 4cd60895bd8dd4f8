"""State that a resume needs as it was a little before the save."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lightning_det.core.run import Run
from lightning_det.ledger.tensors import Tensors
from lightning_det.loop.position import LoopPosition, Phase
from lightning_det.objects.rngs import get_state, preserved, set_state
from lightning_det.state.modes import Modes
from lightning_det.state.rngs import RngState

_States = list[tuple[Any, Any]]  # generators, each with a state


class TrainingRngs:
    """The generators as they were before the code that a resume runs again, and outside any validation."""

    def __init__(self, run: Run, position: LoopPosition) -> None:
        self._run = run
        self._rngs = run.rngs
        self._position = position
        self._before_passes: list[RngState] = []
        self._before_validation: _States = []
        self._before_step: _States = []
        self._of_steps: list[Any] = []

    def begin_epoch(self) -> None:
        self._before_passes = [self._rngs.state_dict()]

    def end_pass(self) -> None:
        self._before_passes.append(self._rngs.state_dict())

    def go_before_pass(self, saved: Any, number: int) -> None:
        self._rngs.set_states(saved["before_passes"][number]["states"])

    def _all(self) -> list[Any]:
        of_data = [*self._run.data.slots.training_rngs().values(), *self._run.host.rngs_of_other_data().values()]
        return [*self._rngs.globals.values(), *self._rngs.held().values(), *of_data]

    def preserved(self) -> AbstractContextManager[Any]:
        return preserved(self._all())

    def begin_steps(self) -> None:
        self._of_steps = self._all()

    def begin_step(self) -> None:
        if self._position.counts.is_at_top:
            self._before_step = _states_of(self._of_steps)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A validation's loaders may share generators with training's."""
        outer = self._before_validation
        rngs = self._all()
        self._before_validation = outer or _states_of(rngs)
        try:
            with preserved(rngs):
                yield
        finally:
            self._before_validation = outer

    @contextmanager
    def as_on_resume(self) -> Iterator[None]:
        """Around a save: it leaves out the draws of an open validation, and of a step that will be taken again."""
        earlier = self._before_validation + (self._before_step if self._position.counts.is_at_top else [])
        with preserved(rng for rng, _ in earlier):
            for rng, state in earlier:
                set_state(rng, state)
            yield

    def state_dict(self) -> dict[str, Any]:
        now = self._before_passes[0] if self._position.phase is Phase.EPOCH_START else self._rngs.state_dict()
        return {**now, "before_passes": list(self._before_passes)}

    def load_state_dict(self, state: Any) -> None:
        self._rngs.load_state_dict(state)
        self._before_passes = list(state["before_passes"])


def _states_of(rngs: list[Any]) -> _States:
    return [(rng, get_state(rng)) for rng in rngs]


class TrainingModes:
    """A script may save between `model.eval()` and `model.train()`, and the resume does not reach the second."""

    def __init__(self, tensors: Tensors, modes: Modes) -> None:
        self._tensors = tensors
        self._modes = modes
        self._in_step: dict[str, bool] = {}

    def _flags(self) -> dict[str, bool]:
        return {prefix: module.training for prefix, module in self._tensors.modules().items()}

    def take_modes_of_step(self) -> None:
        self._in_step = self._flags()

    def state_dict(self) -> dict[str, bool]:
        """A model that is in eval mode throughout counts as it was in a step."""
        now = self._flags()
        modules = self._tensors.modules()
        roots = [prefix for prefix in modules if not prefix or (prefix.count(".") == 1 and _is_holder(modules[""]))]
        resting = tuple(root for root in roots if not any(now[prefix] for prefix in now if prefix.startswith(root)))
        switched = {prefix: flag for prefix, flag in self._in_step.items() if prefix.startswith(resting)}
        return self._modes.state_dict() | switched

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._modes.load_state_dict(state)
        self.take_modes_of_step()


def _is_holder(module: Any) -> bool:
    """Of several models."""
    return type(module) is torch.nn.Module
