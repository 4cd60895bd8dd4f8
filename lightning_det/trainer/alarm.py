"""A time limit that holds even while the training thread is stuck in a step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LOOKS = 0.05


class Alarm:
    """A signal handler may bring `deadline` forward, since that takes no lock."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    @contextmanager
    def calling(self, action: Callable[[], None]) -> Iterator[None]:
        """At the deadline, another thread calls `action`. The context does not end in the middle of that call."""
        cancelled = threading.Event()

        def wait() -> None:
            while not cancelled.wait(_SECONDS_BETWEEN_LOOKS):
                if time.monotonic() >= self.deadline:
                    action()
                    return

        (thread := threading.Thread(target=wait, name="lightning_det alarm", daemon=True)).start()
        try:
            yield
        finally:
            cancelled.set()
            thread.join()

    @contextmanager
    def raising(self, error: BaseException) -> Iterator[None]:
        """At the deadline, the main thread raises `error`. SIGALRM is often taken, and a late SIGURG does nothing."""
        if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: object) -> None:
            if time.monotonic() >= self.deadline:
                raise error

        earlier, main = signal.signal(signal.SIGURG, interrupt), threading.get_ident()
        with self.calling(lambda: signal.pthread_kill(main, signal.SIGURG)):
            try:
                yield
            finally:
                signal.signal(signal.SIGURG, earlier or signal.SIG_DFL)
