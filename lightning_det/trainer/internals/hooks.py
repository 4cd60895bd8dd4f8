"""Lightning calls a hook on every callback and on the module. A checkpoint may be saved anywhere in that round."""

import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from lightning_det.objects.shadowing import shadowed
from lightning_det.trainer.listeners import named_callbacks
from lightning_det.trainer.namespaces import in_every_namespace, in_namespace_of, is_a

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

MODULE = "the module"


def is_overridden(listener: Any, hook: str) -> bool:
    method = getattr(listener, hook, None)
    function = getattr(method, "__func__", method)
    bases = in_every_namespace("Callback", "LightningModule")
    return callable(method) and all(function is not getattr(base, hook, None) for base in bases)


class Hooks:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._call_callbacks = in_namespace_of(trainer, "trainer.call._call_callback_hooks")
        self._call_module = in_namespace_of(trainer, "trainer.call._call_lightning_module_hook")
        self._savers: dict[str, Any] = {}
        self._thread = threading.get_ident()  # that of the loop, since a hook may have another thread save

    def _in_order(self, hook: str) -> dict[str, Any]:
        named = named_callbacks(self._trainer) | {MODULE: self._trainer.lightning_module}
        if hook != "on_train_epoch_end":
            return named
        last = ("callbacks.Checkpoint", "callbacks.EarlyStopping")
        return dict(sorted(named.items(), key=lambda item: is_a(item[1], *last)))

    def listeners(self, hook: str) -> dict[str, Any]:
        """The listeners that override this hook, by name, in the order of their calls."""
        return {name: listener for name, listener in self._in_order(hook).items() if is_overridden(listener, hook)}

    def names(self, hook: str, names: list[str] | None) -> list[str]:
        """The given names, or those of all listeners for None."""
        return list(self.listeners(hook)) if names is None else names

    def _running_hook(self) -> str | None:
        return self._trainer.lightning_module._current_fx_name

    def running(self, hook: str) -> Any:
        """The listener whose turn it is, if this hook's round is going on. Only Lightning's caller knows that."""
        if self._running_hook() != hook:
            return None
        for frame, _ in traceback.walk_stack(sys._current_frames().get(self._thread)):
            if frame.f_code.co_name == "_call_callback_hooks" and "callback" in frame.f_locals:
                return frame.f_locals["callback"]
            if frame.f_code.co_name in ("_call_lightning_module_hook", "_call_strategy_hook"):
                return self._trainer.lightning_module  # the strategy's turn is right after the module's
        return None

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Remembers who asked for a checkpoint, since the hooks that make it replace Lightning's current hook."""
        hook = self._running_hook()
        self._savers = {hook: self.running(hook)} if hook else {}
        try:
            yield
        finally:
            self._savers = {}

    def saver(self, *hooks: str) -> Any:
        """The listener that is saving, if it does so from one of these hooks."""
        return next((self._savers[hook] for hook in hooks if hook in self._savers), None)

    def due_after_saver(self, hook: str) -> list[str] | None:
        """The listeners whose turn comes after the one that is saving. None if none saves from this hook."""
        saver = self.saver(hook)
        return None if saver is None else list(self.after(hook, saver))

    def after(self, hook: str, listener: Any) -> dict[str, Any]:
        """The listeners that Lightning calls after this one."""
        everyone = list(self._in_order(hook).items())
        turn = next((number for number, (_, other) in enumerate(everyone) if other is listener), len(everyone))
        return {name: other for name, other in everyone[turn + 1 :] if is_overridden(other, hook)}

    @contextmanager
    def muted(self, hook: str, names: Collection[str]) -> Iterator[None]:
        """Lightning passes over a hook that is not callable."""
        with ExitStack() as muting:
            for name, listener in self.listeners(hook).items():
                if name in names:
                    muting.enter_context(shadowed(listener, **{hook: None}))
            yield

    def only(self, hook: str, names: Collection[str] | None) -> Any:
        """Mutes all listeners but the named ones. None mutes nobody."""
        return self.muted(hook, () if names is None else self.listeners(hook).keys() - set(names))

    def call(self, hook: str, names: Collection[str] | None, *arguments: Any) -> None:
        """Calls the hook on the named listeners, also from within another hook."""
        with self.only(hook, names):
            self._call_callbacks(self._trainer, hook, *arguments)
            self._call_module(self._trainer, hook, *arguments)
