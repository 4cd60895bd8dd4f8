"""Lightning calls a hook on every callback and on the module. A checkpoint may be saved anywhere in that round."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_det.namespaces import in_every_namespace, in_namespace_of
from lightning_det.resume.streams import named_callbacks

MODULE = "the module"
_HOOK_BASES = (*in_every_namespace("Callback"), *in_every_namespace("LightningModule"))
CHECKPOINTERS = in_every_namespace("callbacks.Checkpoint")
_MONITORING = (*CHECKPOINTERS, *in_every_namespace("callbacks.EarlyStopping"))
_ABSENT = object()


def is_overridden(listener: Any, hook: str) -> bool:
    method = getattr(listener, hook, None)
    function = getattr(method, "__func__", method)
    return callable(method) and all(function is not getattr(base, hook, None) for base in _HOOK_BASES)


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._call_callbacks = in_namespace_of(trainer, "trainer.call._call_callback_hooks")
        self._call_module = in_namespace_of(trainer, "trainer.call._call_lightning_module_hook")

    def _in_order(self, hook: str) -> dict[str, Any]:
        named = named_callbacks(self._trainer) | {MODULE: self._trainer.lightning_module}
        if hook != "on_train_epoch_end":
            return named
        return dict(sorted(named.items(), key=lambda item: isinstance(item[1], _MONITORING)))

    def listeners(self, hook: str) -> dict[str, Any]:
        """Those that do something in this hook, by name, in the order of their calls."""
        return {name: listener for name, listener in self._in_order(hook).items() if is_overridden(listener, hook)}

    def current(self, *hooks: str) -> tuple[str, Any, tuple[Any, ...]] | None:
        """The hook among these that is running now, with its listener and its arguments.

        Reading this from the stack costs nothing on the steps that save no checkpoint.
        """
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code in (self._call_callbacks.__code__, self._call_module.__code__):
                names = frame.f_locals
                if names["trainer"] is self._trainer and names["hook_name"] in hooks:
                    return names["hook_name"], names.get("callback", names["pl_module"]), names["args"]
            frame = frame.f_back
        return None

    def after(self, hook: str, listener: Any) -> dict[str, Any]:
        """Those whose turn in this round is still to come."""
        everyone = list(self._in_order(hook).items())
        turn = next((number for number, (_, other) in enumerate(everyone) if other is listener), len(everyone))
        return {name: other for name, other in everyone[turn + 1 :] if is_overridden(other, hook)}

    @contextmanager
    def muted(self, hook: str, names: Collection[str]) -> Iterator[None]:
        """Lightning passes over a hook that is not callable."""
        listeners = [listener for name, listener in self.listeners(hook).items() if name in names]
        own = [vars(listener).get(hook, _ABSENT) for listener in listeners]
        for listener in listeners:
            vars(listener)[hook] = None
        try:
            yield
        finally:
            for listener, earlier in zip(listeners, own, strict=True):
                del vars(listener)[hook]
                if earlier is not _ABSENT:
                    vars(listener)[hook] = earlier

    def only(self, hook: str, names: Collection[str] | None) -> Any:
        """Mutes all but these. None stands for everyone."""
        return self.muted(hook, () if names is None else self.listeners(hook).keys() - set(names))

    def call(self, hook: str, names: Collection[str] | None, *arguments: Any) -> None:
        with self.only(hook, names):
            self._call_callbacks(self._trainer, hook, *arguments)
            self._call_module(self._trainer, hook, *arguments)
