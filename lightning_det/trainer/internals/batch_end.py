"""A save in `on_train_batch_end` comes before other listeners' turns, and a resume lacks that hook's arguments."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_det.core.phases import Phase, Phases, Point
from lightning_det.objects.plain import NotPlainError, pack, unpack
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.listeners import is_checkpointer
from lightning_det.trainer.namespaces import is_a, is_lightnings

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_HOOK = Phase.BATCH_END.value
_LARGEST_BYTES = 256 * 2**20


class BatchEnd:
    """Lightning's own checkpointers only save, so the others can have their turns first.

    Any other saver may have swapped the weights for the save. Then the checkpoint holds the arguments instead.
    """

    def __init__(self, trainer: "Trainer", phases: Phases, hooks: Hooks) -> None:
        self._trainer, self._phases, self._hooks = trainer, phases, hooks
        self.arguments: tuple[Any, ...] = ()
        self.until_batch_ends = ExitStack()
        self._packed: Any = None

    def _later(self, saver: Any) -> list[str]:
        later = self._hooks.after(_HOOK, saver).items()
        return [name for name, other in later if not is_checkpointer(other)]

    def finish_before_saving(self) -> bool:
        """Tells whether nothing is left of the batch but saves."""
        saver = self._hooks.running(_HOOK) if self._phases.current is Phase.BATCH_END else None
        if saver is None:
            return False
        later = self._later(saver)
        if later and not _only_saves(saver):
            return False
        self._hooks.call(_HOOK, later, *self.arguments)
        self.until_batch_ends.enter_context(self._hooks.muted(_HOOK, later))
        return True

    def with_pending_hooks(self, point: Point) -> Point:
        if point.phase is not Phase.BATCH_END or point.flaw:
            return point
        bars = self._hooks.listeners(_HOOK)
        later = self._later(self._hooks.saver(_HOOK))
        pending = [name for name in later if not is_a(bars[name], "callbacks.ProgressBar")]
        try:
            self._packed = pack(self.arguments, _LARGEST_BYTES) if pending else None
        except NotPlainError as error:
            flaw = (
                f"it was saved before the {_HOOK} of {pending[0]}, whose arguments cannot be stored as {error}. "
                "Save with ModelCheckpoint, or from the last listener of that hook"
            )
            return Point(point.phase, [], flaw)
        return replace(point, pending=pending)

    def state_dict(self) -> Any:
        packed, self._packed = self._packed, None
        return packed

    def load_state_dict(self, state: Any) -> None:
        self.arguments = unpack(state, self._trainer.strategy.root_device) if state else ()

    def finish_resume(self, pending: list[str] | None) -> None:
        if pending:
            self._hooks.call(_HOOK, pending, *self.arguments)


def _only_saves(listener: Any) -> bool:
    own = [name for kind in type(listener).__mro__ if not is_lightnings(kind) for name in vars(kind)]
    return is_checkpointer(listener) and not any(name.startswith("_save") or name == _HOOK for name in own)
