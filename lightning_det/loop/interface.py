"""`DeterministicLoop`: checks its use, and leaves the work to one `Training`."""

import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from lightning_det.core.entry import Entry
from lightning_det.core.options import Options, Policy, Requirement, naming_valid_arguments
from lightning_det.ledger.report import Report
from lightning_det.loop.control_flow import ControlFlow
from lightning_det.loop.position import LoopPosition
from lightning_det.loop.stored import entry_of, state_of
from lightning_det.loop.trained import Trained

T = TypeVar("T")
Several: TypeAlias = T | Sequence[T] | Mapping[str, T]


class DeterministicLoop:
    """Makes a hand-written loop repeat and resume bit for bit, and proves each resume against a ledger.

    Args:
        model: A module, as it is or as Fabric, Accelerate or DDP has wrapped it, or a list or dict of them.
        optimizer: An optimizer, or a list or dict of them.

    The other arguments are those of `Deterministic`. The default `ledger_dir` is `./lightning_det`.
    """

    @naming_valid_arguments
    def __init__(
        self,
        model: Several[torch.nn.Module],
        optimizer: Several[torch.optim.Optimizer],
        *,
        on_divergence: Policy = "auto",
        ledger_dir: str | os.PathLike | None = None,
        every_n_steps: int = 1,
        per_rank_streams: bool = False,
        warn_only: bool = False,
        fill_uninitialized_memory: bool = False,
        kernels: bool = True,
        portable_dropout: bool = False,
        track: Sequence[str] = (),
        ignore: Sequence[str] = (),
        branch: str | None = None,
        require: Requirement | None = None,
    ) -> None:
        options = Options(
            on_divergence,
            ledger_dir,
            every_n_steps,
            per_rank_streams,
            warn_only,
            fill_uninitialized_memory,
            kernels,
            portable_dropout,
            track=track,
            ignore=ignore,
            branch=branch,
            require=require,
        )
        self._position = LoopPosition()
        self._trained = Trained(model, optimizer)
        self._flow = ControlFlow(self._trained, options, self._position)
        self._context: ExitStack | None = None
        self._was_entered = False

    def __enter__(self) -> "DeterministicLoop":
        if self._was_entered:
            raise RuntimeError("This DeterministicLoop has been entered before. Make a new one for each run.")
        self._was_entered = True
        self._trained.look_for_wrappers(sys._getframe(1))
        with ExitStack() as context:
            context.enter_context(self._flow.running())
            self._context = context.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        context = self._context
        self._context = None
        assert context
        context.__exit__(*exception)

    def _require_context(self, name: str) -> None:
        if not self._context:
            raise RuntimeError(
                f"loop.{name} works only inside the loop's context. "
                "Put it under `with DeterministicLoop(model, optimizer) as loop:`."
            )

    @property
    def step(self) -> int:
        """The number of steps, or batches, finished before this one, over the whole run."""
        return self._position.step

    @property
    def report(self) -> Report:
        """`status`, `reason`, `verified_steps`, `lost` and `divergence`."""
        return self._flow.report

    @property
    def stop_requested(self) -> bool:
        """True on all ranks from the same step after SIGTERM, SIGINT or SIGUSR1. Those are caught once it is read."""
        stop = self._flow.stop
        if not stop:
            return False
        return stop.read() if self._context else stop.answer

    def epochs(self, n: int) -> Iterator[int]:
        """The numbers of the epochs below `n`, from the restored one on."""
        self._require_context("epochs()")
        left = max(_whole_number("epochs", n) - self._position.epoch, 0)
        caller = sys._getframe(1)
        return _Series(lambda: self._checked("epochs()", self._flow.epochs(n, caller)), lambda: left)

    def steps(self, n: int) -> Iterator[int]:
        """The numbers of the steps below `n`, from the restored one on, for a loop that draws its own batches."""
        self._require_context("steps()")
        left = max(_whole_number("steps", n) - self._position.step, 0)
        caller = sys._getframe(1)
        return _Series(lambda: self._checked("steps()", self._flow.steps(n, caller)), lambda: left)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches, from the restored position on. A step is recorded when the loop's body ends."""
        self._require_context("batches()")
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"batches takes a DataLoader or another iterable, not {loader!r}.")
        length = self._flow.length_of(loader)
        caller = sys._getframe(1)
        return _Series(lambda: self._checked("batches()", self._flow.batches(loader, caller)), length)

    def _checked(self, name: str, items: Iterator[T]) -> Iterator[T]:
        self._require_context(name)
        yield from items

    def record(self, loss: Any = None, **values: Any) -> None:
        """Fingerprints the values in this step. Those given between steps, as in a validation, count as metrics."""
        self._require_context("record()")
        self._flow.record(loss, values)

    def validation(self) -> AbstractContextManager[None]:
        """A context whose draws and loaders do not disturb training."""
        self._require_context("validation()")
        return self._flow.validation()

    def state_dict(self) -> dict[str, Any]:
        """Plain data, for your own checkpoint. It holds every rank's state, so all ranks call it together."""
        return state_of(self._flow.entry() if self._context else self._flow.entry_outside())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave. It is restored and checked when the loop begins."""
        entry: Entry | None = entry_of(state_dict)
        if self._was_entered and not (self._context and self._flow.may_load):
            raise RuntimeError(
                "This DeterministicLoop has begun to train, so it cannot load a state. Load before loop.epochs(), "
                "loop.batches() and loop.steps(). To go back to a checkpoint, leave the context and make a new loop."
            )
        self._flow.load(entry)


def _whole_number(unit: str, n: Any) -> int:
    if not hasattr(n, "__index__") or n < 0:
        raise ValueError(f"{unit} takes the whole run's number of {unit}, an integer of 0 or more, not {n!r}.")
    return operator.index(n)


class _Series(Generic[T]):
    """Only the `for` statement holds the iterator, so that a `break` ends it even while a progress bar holds this."""

    def __init__(self, start: Callable[[], Iterator[T]], length: Callable[[], int]) -> None:
        self._start = start
        self._length = length
        self._by_hand: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._by_hand or self._start()

    def __next__(self) -> T:
        self._by_hand = iter(self)
        return next(self._by_hand)

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True
