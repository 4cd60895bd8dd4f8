"""A stop inside a validation saves the state from before it, and the resume runs that validation again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_det.ledger.recorder import Recorder, Sample

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


class ValidationStart:
    def __init__(self, trainer: "Trainer", recorder: Recorder) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._state: Sample | None = None
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def keep(self) -> None:
        self._state = self._recorder.state()
        model = self._trainer.strategy.model
        if (
            isinstance(model, DistributedDataParallel)
            and model.will_sync_module_buffers()
            and model.process_group.rank()
        ):
            self._buffers = [(buffer, buffer.detach().to("cpu", copy=True)) for buffer in model.modules_buffers]

    def forget(self) -> None:
        self._state = None
        self._buffers = []

    @property
    def is_kept(self) -> bool:
        return self._state is not None

    def can_be_saved(self) -> bool:
        """False once a hook has changed the weights for the validation, as one that swaps in an average does."""
        with self.own_buffers():
            return self._state is not None and self._state.digests() == self._recorder.state().digests()

    @contextmanager
    def own_buffers(self) -> Iterator[None]:
        """Takes back the buffers of rank 0, which DDP has sent to the others in the validation's first batch."""
        pairs = [(live, own) for live, own in self._buffers if live.shape == own.shape]
        received = [(live, live.detach().to("cpu", copy=True)) for live, _ in pairs]
        _fill(pairs)
        try:
            yield
        finally:
            _fill(received)


def _fill(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for live, value in pairs:
        live.data.copy_(value)
