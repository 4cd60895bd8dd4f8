"""The hooks that move a batch to its device may draw. A resume that loads its batch again runs them again."""

from typing import TYPE_CHECKING, Any

from lightning_det.core.entry import Snapshot
from lightning_det.core.run import Run
from lightning_det.objects.plain import packed_states
from lightning_det.state.extra_tensors import Extra, ExtraTensors
from lightning_det.trainer.listeners import datamodule_of
from lightning_det.trainer.namespaces import in_namespace_of
from lightning_det.trainer.phases import FitPoint, Task, Todo

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class BatchTransfer:
    """Saves the rngs as they were before a batch's transfer hooks."""

    def __init__(self, trainer: "Trainer", run: Run, todo: Todo) -> None:
        self._trainer = trainer
        self._run = run
        self._rngs = run.rngs
        self._todo = todo
        self._copier = ExtraTensors(run.tensors, run.host.device)
        self.may_draw = False
        self._before: dict[str, Any] | None = None
        # What the hooks must not change a second time, as the checkpoint has it.
        self._rngs_at_save: dict[str, Any] = {}
        self._buffers_at_save: Extra = {}
        self._snapshot: Snapshot | None = None

    def prepare(self) -> None:
        plain = in_namespace_of(self._trainer, "core.hooks.DataHooks")
        holders = [item for item in (self._trainer.lightning_module, datamodule_of(self._trainer)) if item is not None]
        self.may_draw = any(
            getattr(type(item), hook) is not getattr(plain, hook) for item in holders for hook in _HOOKS
        )

    def begin_batch(self) -> None:
        self._before = packed_states(self._rngs.globals | self._rngs.watched())

    def state_at(self, point: FitPoint) -> dict[str, Any] | None:
        return self._before if point.loads_batch_again else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Comes after the generators' own restore."""
        self._before = state
        if state is not None and self._run.resume:
            self._snapshot = self._run.resume.snapshot
        if Task.BATCH_START_HOOKS in self._todo:
            self.go_before_batch()

    def go_before_batch(self) -> None:
        self._rngs_at_save = packed_states(self._rngs.globals | self._rngs.held())
        self._rngs.set_states(self._before or {})

    def keep_buffers(self) -> None:
        """The checkpoint's buffers have what the hooks did for this batch, which must not count twice."""
        if self.may_draw:
            self._buffers_at_save = self._copier.copy(("buffer", name) for name in self._run.tensors.buffers()[0])

    def return_to_save(self) -> None:
        """Called once the batch is on its device again."""
        if self._snapshot:
            self._run.tracked.load_state_dict(self._snapshot["tracked"])
            self._run.user_state.restore_again(self._snapshot["user_state"])
            self._snapshot = None
        self._rngs.set_states(self._rngs_at_save)
        self._copier.load_state_dict(self._buffers_at_save)
        self._buffers_at_save = {}
