"""Accelerate wraps a loader. Its own code still runs, on the inner loader's resumable batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_det.objects.owners import is_from
from lightning_det.objects.shadowing import shadowed

Start = Callable[[], Iterator[Any]]


def inner_loader(loader: Any) -> Any:
    return loader.base_dataloader if is_from(("accelerate",), "DataLoaderAdapter", loader) else loader


def is_dispatcher(loader: Any) -> bool:
    """Whether rank 0 reads for all ranks."""
    return is_from(("accelerate",), "DataLoaderDispatcher", loader)


@contextmanager
def reading_from(loader: Any, start: Start) -> Iterator[Iterable[Any]]:
    """Within it, a wrapper calls `start` where it would iterate its inner loader. It gives what to iterate."""
    inner = inner_loader(loader)
    if inner is loader:
        yield start()
        return
    with shadowed(loader, base_dataloader=StandIn(inner, start)):
        yield loader


class StandIn:
    """A loader with other batches."""

    def __init__(self, inner: Any, start: Start) -> None:
        self.__inner = inner
        self.__start = start

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A wrapper claims its inner loader's class as its own."""
        return self.__inner.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__inner, name)

    def __len__(self) -> int:
        return len(self.__inner)

    def __iter__(self) -> Iterator[Any]:
        return self.__start()
