"""Launchers signal a job's every process, but a loader's workers are needed until their rank has stopped.

So a worker catches the stop signals and does nothing. Unlike a blocked or an ignored signal, a caught one is back at
its default in any program that the worker starts. A handler cannot tell who sent a SIGTERM, so the rank ends such a
worker with SIGKILL.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from functools import cache, partial
from multiprocessing import forkserver
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _set_worker_signal_handlers

from lightning_det.objects.shadowing import shadowed

_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")]
_SECONDS_BETWEEN_CHECKS = 1
_SECONDS_TO_DIE = 5


class _Worker(BaseProcess):
    _popen: Any

    def start(self) -> None:
        """The worker inherits this mask, which covers the moments before it calls `outlast_stop_signals`."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            super().start()
            # `Process.terminate` ends here, and so does the exit of the rank. A cycle would keep the pipes open.
            self._popen.terminate = partial(_kill, weakref.proxy(self._popen))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill(popen: Any) -> None:
    # Until the killed worker has been waited for, PyTorch's SIGCHLD handler raises an error about it.
    with suppress(RuntimeError):
        popen.kill()
        popen.wait(_SECONDS_TO_DIE)
    popen.wait(_SECONDS_TO_DIE)


@cache
def _fork_server_of(rank_pid: int) -> Any:
    """Python's own server dies of a SIGTERM to its group, and the rank then takes its workers for dead.

    This one is started by `_Worker.start`, and keeps that mask. It serves no other process, which would inherit it.
    """
    server = forkserver.ForkServer()
    server.set_forkserver_preload(vars(forkserver)["_forkserver"]._preload_modules)
    return server


_WORKER_CONTEXTS: dict[type, BaseContext] = {}

if sys.platform != "win32":

    class ForkProcess(_Worker, multiprocessing.context.ForkProcess):
        pass

    class SpawnProcess(_Worker, multiprocessing.context.SpawnProcess):
        pass

    class ForkServerProcess(_Worker, multiprocessing.context.ForkServerProcess):
        def start(self) -> None:
            with shadowed(forkserver, connect_to_new_process=_fork_server_of(os.getpid()).connect_to_new_process):
                super().start()

    class _ForkContext(multiprocessing.context.ForkContext):
        Process = ForkProcess

    class _SpawnContext(multiprocessing.context.SpawnContext):
        Process = SpawnProcess

    class _ForkServerContext(multiprocessing.context.ForkServerContext):
        Process = ForkServerProcess

    _WORKER_CONTEXTS[multiprocessing.context.ForkServerContext] = _ForkServerContext()
    _WORKER_CONTEXTS[multiprocessing.context.ForkContext] = _ForkContext()
    _WORKER_CONTEXTS[multiprocessing.context.SpawnContext] = _SpawnContext()


def worker_context(loader: DataLoader) -> dict[str, Any]:
    """The item for `vars(loader)` under which it starts workers that may call `outlast_stop_signals`."""
    if not loader.num_workers:
        return {}
    context = loader.multiprocessing_context or multiprocessing.get_context()
    return {"_DataLoader__multiprocessing_context": _WORKER_CONTEXTS.get(type(context), context)}


def outlast_stop_signals() -> None:
    """Called in each worker of a fit's loaders, before the user's `worker_init_fn`."""
    is_a_process = multiprocessing.parent_process() and threading.current_thread() is threading.main_thread()
    if sys.platform == "win32" or not is_a_process:  # litdata's workers may be threads
        return
    usual = {number: _usual_handler(number) for number in _STOP_SIGNALS if _is_to_be_caught(number)}
    for number in usual:
        signal.signal(number, _do_nothing)
        signal.siginterrupt(number, False)  # or a C library's read would fail
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    _restore_in_forks(usual)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), name="lightning_det signals", daemon=True).start()


def _usual_handler(number: int) -> Any:
    """A forked worker has its rank's handlers, among them the one with which this package defers Ctrl-C."""
    handler = signal.getsignal(number)
    is_ours = getattr(handler, "__module__", "").startswith("lightning_det.")
    return signal.default_int_handler if number == signal.SIGINT and is_ours else handler


def _is_to_be_caught(number: int) -> bool:
    if number == signal.SIGTERM:
        return isinstance(multiprocessing.current_process(), _Worker)  # a rank can end other processes only by SIGTERM
    return _usual_handler(number) in (signal.SIG_DFL, signal.default_int_handler)


def _do_nothing(number: int, frame: Any) -> None:
    pass


def _restore_in_forks(usual: dict[signal.Signals, Any]) -> None:
    """Gives a worker's forks the usual handlers back. The signals are blocked until then, so that none is lost."""
    forking_thread = threading.local()

    def block() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def restore() -> None:
        caught = [number for number in usual if signal.getsignal(number) is _do_nothing]
        for number in caught:
            signal.signal(number, usual[number] or signal.SIG_DFL)
        if signal.SIGTERM in caught:
            _set_worker_signal_handlers()  # PyTorch's is set in C, where `getsignal` does not see it
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _end_with_parent(parent_pid: int) -> None:
    """A busy worker does not notice that its rank has died, and the launcher's SIGTERM no longer ends it."""
    rank = multiprocessing.parent_process()  # a fork server's worker has that server for its parent
    while os.getppid() == parent_pid and rank and rank.is_alive():
        time.sleep(_SECONDS_BETWEEN_CHECKS)
    os._exit(0)
