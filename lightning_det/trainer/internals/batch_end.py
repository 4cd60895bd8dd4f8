"""A save in `on_train_batch_end` comes before other listeners' turns, and a resume lacks that hook's arguments."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_det.core.run import Run
from lightning_det.hashing import Hasher, leaves
from lightning_det.ledger.order import keys_of
from lightning_det.objects.plain import pack, unpack
from lightning_det.trainer.internals.hooks import Hooks
from lightning_det.trainer.internals.position import FitPosition
from lightning_det.trainer.listeners import is_checkpointer
from lightning_det.trainer.namespaces import is_a, is_lightnings
from lightning_det.trainer.phases import FitPoint, Phase
from lightning_det.trainer.transfer import BatchTransfer

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_HOOK = Phase.BATCH_END.value
_WAY_OUT = "Save with ModelCheckpoint, or from the last listener of that hook"
_OTHER_BATCH = (
    f"this resume is not exact: the checkpoint was saved with calls of {_HOOK} still due, and their batch was "
    f"another when it was loaded again, as when the step changes it in place. {_WAY_OUT}"
)


class BatchEnd:
    """Deals with the `on_train_batch_end` hooks that would be called after one that saves.

    Lightning's own checkpoint callbacks only save, so those hooks are called first. Any other saver may have swapped
    the weights for its save. Then a resume loads the batch again, and calls them.
    """

    def __init__(
        self, trainer: "Trainer", run: Run, position: FitPosition, hooks: Hooks, transfer: BatchTransfer
    ) -> None:
        self._trainer = trainer
        self._ledger = run.ledger
        self._ignored = run.ignored
        self._position = position
        self._hooks = hooks
        self._transfer = transfer
        self.arguments: tuple[Any, ...] = ()
        self.until_batch_ends = ExitStack()
        self._loaded: dict[str, Any] = {}

    def _later(self, saver: Any) -> list[str]:
        later = self._hooks.after(_HOOK, saver).items()
        return [name for name, other in later if not is_checkpointer(other)]

    def finish_before_saving(self) -> bool:
        """Tells whether nothing is left of the batch but saves."""
        saver = self._hooks.running(_HOOK) if self._position.phase is Phase.BATCH_END else None
        if saver is None:
            return False
        later = self._later(saver)
        if later and not _only_saves(saver):
            return False
        self._hooks.call(_HOOK, later, *self.arguments)
        self.until_batch_ends.enter_context(self._hooks.muted(_HOOK, later))
        return True

    def with_pending_hooks(self, point: FitPoint) -> FitPoint:
        if point.phase is not Phase.BATCH_END or point.flaw:
            return point
        listeners = self._hooks.listeners(_HOOK)
        later = self._later(self._hooks.saver(_HOOK))
        pending = [name for name in later if not is_a(listeners[name], "callbacks.ProgressBar")]
        if pending and (obstacle := self._obstacle()):
            flaw = f"it was saved before the {_HOOK} of {pending[0]}, {obstacle}. {_WAY_OUT}"
            return replace(point, pending=[], flaw=flaw)
        return replace(point, pending=pending)

    def _obstacle(self) -> str | None:
        """Why a resume could not give the hooks their arguments."""
        if is_a(self._trainer.fit_loop._data_fetcher, "loops.fetchers._DataLoaderIterDataFetcher"):
            return "whose batch cannot be loaded again, as the step takes it from dataloader_iter"
        if not _holds_only_numbers(self.arguments[0]):
            return "whose outputs are not stored, as they hold more than numbers and one-element tensors"
        return None

    def _digests_of(self, batch: Any) -> dict[int, int]:
        """Each field's digest, under the digest of its name."""
        found = leaves(batch, "batch")
        names, values = self._ignored.removed_from("batch", (tuple(found.names), found.values))
        return dict(zip(keys_of(names), Hasher().submit(values).result(), strict=True))

    def state_at(self, point: FitPoint) -> dict[str, Any] | None:
        if not (point.phase is Phase.BATCH_END and point.pending):
            return None
        outputs, batch, _ = self.arguments
        return {"outputs": pack(outputs), "batch_digests": self._digests_of(batch)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._loaded = unpack(state or {}, self._trainer.strategy.root_device)
        self.arguments = self._loaded.pop("arguments", ())  # only `compat` gives these

    @property
    def needs_batch(self) -> bool:
        return bool(self._loaded)

    def load_batch(self, fetcher: Any) -> None:
        """The data stands one batch before the save."""
        loaded = self._loaded
        self._loaded = {}
        self._transfer.go_before_batch()
        self._transfer.keep_buffers()
        batch = self._next_batch(fetcher)
        self._transfer.return_to_save()
        digests = self._digests_of(batch)
        if batch is None or loaded["batch_digests"].keys() - digests.keys():
            # The hooks could fail for want of a field. Without them, later steps are bound to differ.
            self._ledger.compare_nothing(_OTHER_BATCH)
            return
        self.arguments = loaded["outputs"], batch, self._trainer.fit_loop.epoch_loop.batch_idx
        if digests != loaded["batch_digests"]:
            self._ledger.mark_unverifiable(_OTHER_BATCH)

    def _next_batch(self, fetcher: Any) -> Any:
        """The batch on its device, as Lightning's loop prepares it. None where the data has ended."""
        trainer = self._trainer
        if not (fetched := next(fetcher, None)):
            return None
        batch = trainer.precision_plugin.convert_input(fetched[0])
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def call_hooks(self, pending: list[str] | None) -> None:
        if pending and self.arguments:
            self._hooks.call(_HOOK, pending, *self.arguments)


def _holds_only_numbers(outputs: Any) -> bool:
    """Only such outputs are stored. Larger ones may be samples, or be made from them."""
    if type(outputs) is dict:
        return all(isinstance(key, str) and _holds_only_numbers(value) for key, value in outputs.items())
    if type(outputs) is torch.Tensor:
        return outputs.numel() == 1
    return type(outputs) in (type(None), bool, int, float) or isinstance(outputs, np.number | np.bool_)


def _only_saves(listener: Any) -> bool:
    own = [name for kind in type(listener).__mro__ if not is_lightnings(kind) for name in vars(kind)]
    return is_checkpointer(listener) and not any(name.startswith("_save") or name == _HOOK for name in own)
