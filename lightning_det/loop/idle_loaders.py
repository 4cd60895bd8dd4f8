"""The loaders that the script reads by itself, as in a validation.

A loader draws a seed from torch's generator whenever it makes an iterator. One with persistent workers does so only
for its first pass, and torchdata's also for a state that is asked for or loaded. A resume must not draw once more.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader

from lightning_det.loop.position import LoopPosition, Phase
from lightning_det.loop.variables import Variables
from lightning_det.loop.wrapped_loaders import unwrapped
from lightning_det.objects.owners import is_from

_IS_UNREAD = "_initial_iter_for_state_dict"  # of torchdata's loader, whose next pass takes the present iterator
_REFERENCES_OF_AN_IDLE_ITERATOR = 2  # its loader's and the counting call's


class IdleLoaders:
    """As a component, it saves which of them have an iterator, and for each whether that is still unread."""

    def __init__(self, variables: Variables, position: LoopPosition, of_training: Callable[[], Iterable[Any]]) -> None:
        self._variables = variables
        self._position = position
        self._of_training = of_training
        self._at_mark: dict[str, bool] = {}
        self._loaded: dict[str, bool] = {}

    def _loaders(self) -> dict[str, Any]:
        of_training = set(map(id, self._of_training()))
        inner = {name: unwrapped(value)[0].loader for name, value in self._variables.data().items()}
        return {
            name: item for name, item in inner.items() if isinstance(item, DataLoader) and id(item) not in of_training
        }

    def _present(self) -> dict[str, bool]:
        return {name: vars(item).get(_IS_UNREAD, False) for name, item in self._loaders().items() if _is_idle(item)}

    def mark(self) -> None:
        """Before code that a resume may run again."""
        self._at_mark = self._present()

    def state_dict(self) -> dict[str, bool]:
        position = self._position
        is_run_again = position.phase is Phase.EPOCH_START or (position.batch_begun and position.counts.is_at_top)
        return self._at_mark if is_run_again else self._present()

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._loaded = state

    def make_iterators(self) -> None:
        """Called after the restore. It draws."""
        for name, loader in self._loaders().items():
            if name not in self._loaded:
                continue
            if _is_stateful(loader):
                loader.state_dict()
                vars(loader)[_IS_UNREAD] = self._loaded[name]
            elif loader.persistent_workers and loader._iterator is None:
                iter(loader)


def _is_stateful(loader: Any) -> bool:
    return is_from(("torchdata",), "StatefulDataLoader", loader)


def _is_idle(loader: Any) -> bool:
    """A stateful loader that was left inside a pass goes on there if the script loads its state, so it is not idle."""
    attributes = vars(loader)
    if attributes.get("_iterator") is None:
        return False
    if sys.getrefcount(attributes["_iterator"]) > _REFERENCES_OF_AN_IDLE_ITERATOR:
        return False
    return not _is_stateful(loader) or loader._iterator._finished or not loader._iterator._num_yielded
