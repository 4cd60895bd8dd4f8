"""Launchers signal a job's every process, but a loader's workers are needed until their rank has stopped.

PyTorch and `multiprocessing` end a worker with SIGTERM too, so it cannot be ignored: its sender decides.
"""

import _thread
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

_KNOWS_SENDERS = hasattr(signal, "sigtimedwait")
_SECONDS_BETWEEN_LOOKS = 1


def outlast_stop_signals() -> None:
    """Called in each worker of a fit's loaders, before the user's `worker_init_fn`."""
    if not _KNOWS_SENDERS or not (rank := multiprocessing.parent_process()):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    # A handler, since programs that the dataset starts would inherit SIG_IGN.
    signal.signal(signal.SIGTERM, _do_nothing)
    for number in _other_stop_signals():
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _do_nothing)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _other_stop_signals())
    threading.Thread(
        target=_await_end, args=(rank.pid, os.getppid()), name="lightning_det signals", daemon=True
    ).start()
    _leave_children_stoppable()


@contextmanager
def starting_workers(loader: Any) -> Iterator[None]:
    """A new worker inherits this mask, which covers the moments before it can call `outlast_stop_signals`."""
    context = loader.multiprocessing_context or multiprocessing
    # A fork server would hand the mask on to processes that are no workers.
    if _KNOWS_SENDERS and loader.num_workers and context.get_start_method() != "forkserver":
        with _masked(signal.SIG_BLOCK, *_other_stop_signals()):
            yield
    else:
        yield


def _other_stop_signals() -> list[int]:
    return [signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]


@contextmanager
def _masked(how: int, *others: int) -> Iterator[None]:
    earlier = signal.pthread_sigmask(how, [signal.SIGTERM, *others])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _do_nothing(number: int, frame: Any) -> None:
    pass


def _await_end(rank_pid: int, parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        if received := signal.sigtimedwait([signal.SIGTERM], _SECONDS_BETWEEN_LOOKS):
            if received.si_pid == rank_pid:
                break
            _thread.interrupt_main(signal.SIGTERM)  # `worker_init_fn` may have set a handler
    os._exit(0)


def _leave_children_stoppable() -> None:
    """They would inherit the mask, and a dataset's `terminate()` would not end its decoder."""
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_unmasked(*arguments: Any, **options: Any) -> None:
        with _masked(signal.SIG_UNBLOCK):
            start(*arguments, **options)

    def unmask() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    subprocess.Popen.__init__ = start_unmasked  # type: ignore[method-assign]
    os.register_at_fork(after_in_child=unmask)
