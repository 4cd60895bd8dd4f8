"""Lightning's `on_exception` round, in which the checkpoint of a stop or of an error is saved."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from lightning_det.core.run import Run
from lightning_det.objects.shadowing import shadowed
from lightning_det.ranks.roll_call import RollCall
from lightning_det.trainer.internals.patches import do_nothing
from lightning_det.trainer.listeners import callbacks_of, datamodule_of
from lightning_det.trainer.namespaces import in_namespace_of, is_a

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_SECONDS_FOR_OTHER_RANKS = 5


def is_spawned(trainer: "Trainer") -> bool:
    """Under a spawning launcher, Lightning handles exceptions in the parent process alone."""
    return is_a(trainer.strategy.launcher, "strategies.launchers._MultiProcessingLauncher")


def announce_early(trainer: "Trainer", ending: BaseException, until_teardown: ExitStack) -> BaseException:
    """Runs the `on_exception` hooks now, and mutes them for later. Returns `ending`, or the exit that a hook raised."""
    if is_spawned(trainer):
        return ending
    status = trainer.state.status
    try:
        raise ending
    except BaseException:  # hooks may look at `sys.exc_info()`
        try:
            with torch.enable_grad(), _loggers_kept_open(trainer):
                in_namespace_of(trainer, "trainer.call._interrupt")(trainer, ending)
        except SystemExit as chosen:
            return chosen
        return ending
    finally:
        trainer.state.status = status
        for listener in (*callbacks_of(trainer), datamodule_of(trainer), trainer.strategy):
            if listener is not None:
                until_teardown.enter_context(shadowed(listener, on_exception=do_nothing))


@contextmanager
def _loggers_kept_open(trainer: "Trainer") -> Iterator[None]:
    """More steps will log, and Lightning finalises the loggers after those. A kill may come first, so they flush."""
    with ExitStack() as shadows:
        for logger in trainer.loggers:
            shadows.enter_context(shadowed(logger, finalize=lambda status, save=logger.save: save()))
        yield


def saves_have_succeeded(trainer: "Trainer") -> bool:
    """Waits for the saves that `AsyncCheckpointIO` still has. Lightning reports a failure at its teardown."""
    plugin: Any = trainer.strategy.checkpoint_io
    while is_a(plugin, "plugins.io.wrapper._WrappingCheckpointIO"):
        if is_a(plugin, "plugins.io.AsyncCheckpointIO") and plugin._executor:
            try:
                plugin._executor.submit(do_nothing).result()
            except RuntimeError:  # an earlier teardown has shut it down
                return False
            if plugin._error:
                return False
        plugin = plugin.checkpoint_io
    return True


class SavesAfterError:
    """A save is a collective, and the ranks that did not fail are waiting in another."""

    def __init__(self, trainer: "Trainer", run: Run) -> None:
        self._trainer = trainer
        self._run = run
        self._is_alone: bool | None = None
        self._until_teardown = ExitStack()

    def allows_save(self) -> bool:
        trainer = self._trainer
        if self._is_alone is None:
            roll_call = RollCall(self._run.writer, trainer.world_size)
            self._is_alone = not roll_call.all_come("save after an error", _SECONDS_FOR_OTHER_RANKS)
            if self._is_alone:
                self._until_teardown.enter_context(_without_other_ranks(trainer.strategy))
                self._run.messages.warn(
                    f"rank {trainer.global_rank} stops without waiting for the others, after {sys.exc_info()[1]!r}.",
                    any_rank=True,
                )
        if not self._is_alone:
            return True
        has_whole_state = "optimizer" in self._run.host.saved_once(self._run.tensors)
        return trainer.is_global_zero and has_whole_state

    def close(self) -> None:
        self._until_teardown.close()


@contextmanager
def _without_other_ranks(strategy: Any) -> Iterator[None]:
    def own(value: Any, *_: Any, **__: Any) -> Any:
        return value

    with shadowed(strategy, barrier=do_nothing, broadcast=own, reduce_boolean_decision=own):
        yield
