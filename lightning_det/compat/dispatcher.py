"""Version 1 of a loop's state holds the samples with which Accelerate's dispatcher fills a short last batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_det.objects.plain import unpack


@contextmanager
def filled_as_stored(dispatcher: Any, filling: Any) -> Iterator[None]:
    """The dispatcher's first slice of a pass is its filling. A newer state has None, and then nothing changes."""
    slice_batch = dispatcher.slice_fn

    def give_filling(*_: Any, **__: Any) -> Any:
        dispatcher.slice_fn = slice_batch
        return unpack(filling, dispatcher.state.device)

    if filling is not None:
        dispatcher.slice_fn = give_filling
    try:
        yield
    finally:
        dispatcher.slice_fn = slice_batch
