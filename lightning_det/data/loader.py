"""What is iterated in the place of each of the user's loaders, which stay as they are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_det.data.confirmation import Confirmation
from lightning_det.data.keying import Seeds
from lightning_det.data.run_context import RunContext
from lightning_det.objects.rng_keys import RngKeys
from lightning_det.objects.rngs import Rngs, global_rngs, preserved

TRAIN = "train"
VAL = "val"


def iterated_by(loader: Any) -> set[str]:
    """The packages whose code makes a DataLoader's iterator."""
    if not isinstance(loader, DataLoader):
        return {""}
    owners = (
        next(kind for kind in type(loader).__mro__ if name in vars(kind)) for name in ("__iter__", "_get_iterator")
    )
    return {owner.__module__.partition(".")[0] for owner in owners}


class Cursor(NamedTuple):
    """A place in a loader. A loader makes several passes in an epoch when it is cycled beside a longer one."""

    epoch: int
    turn: int = -1
    offset: int = 0
    at_start: Any = None  # how the sampler or the stream differed, as the pass began, from how it was built
    record: Any = None  # what else is known of the pass


class LoadingObserver:
    """Lets a tool learn which samples a batch holds. Append one to `Surroundings.observers`."""

    def on_pull_due(self) -> None:
        """The group is about to pull its next batch, so its loaders' cursors stand before that batch."""

    def on_indices(self, loader: "ResumableLoader", start: Cursor, number: int, indices: Any) -> None:
        """A sampler has given the indices for batch `number` of the pass that was opened at `start`."""


@dataclass
class Surroundings:
    """What the loaders of one loop share."""

    stage: str
    seeds: Callable[[], Seeds]
    model: Any
    shows_progress: bool
    is_ignored: Callable[[str], bool]  # a batch field, by its name
    run: RunContext
    training_rngs: Callable[[], Rngs] = dict  # a validation's loaders may hold them too, and must not move them
    rng_keys: RngKeys = field(default_factory=RngKeys)
    stream_keys: dict[str, int] = field(default_factory=dict)  # of this epoch
    at_validation_start: dict[str, int] = field(default_factory=dict)  # digests of the global generators
    observers: list[LoadingObserver] = field(default_factory=list)


class ResumableLoader:
    """A resume calls `resume_at` or `resume_after`, then `confirm`, and only then iterates."""

    def __init__(self, loader: Any, number: int, surroundings: Surroundings) -> None:
        self.loader = loader
        self.number = number
        self.surroundings = surroundings
        self.name = f"{surroundings.stage}[{number}]"
        self.cursor = Cursor(0)

    def rngs(self) -> Rngs:
        """The user's own, under names that tell the loader too."""
        raise NotImplementedError

    def stored(self, cursor: Cursor) -> tuple[Any, ...]:
        """A cursor that this loader has had, as plain data."""
        raise NotImplementedError

    def state_between_passes(self) -> dict[str, Any]:
        """What an ended epoch leaves to the next, as plain data."""
        raise NotImplementedError

    def resume_at(self, cursor: Cursor) -> None:
        raise NotImplementedError

    def resume_after(self, left: dict[str, Any]) -> None:
        raise NotImplementedError

    def confirm(self, *, thorough: bool) -> Confirmation:
        """Goes to the position. With `thorough`, it loads a batch even where only the comparison needs one."""
        raise NotImplementedError

    def size(self) -> list[Any]:
        """For a pass's record: the number of batches, or 0 where that is unknown, and their size."""
        try:
            length = len(self)
        except (TypeError, NotImplementedError):
            length = 0
        return [length, vars(self.loader).get("batch_size") if isinstance(self.loader, DataLoader) else None]

    def has_only_the_rest(self, cursor: Cursor) -> bool:
        """A loader that restores its own position may report just what is left of the pass as its length."""
        length, batch_size = self.size()
        return length > 0 < cursor.offset and [length + cursor.offset, batch_size] == (cursor.record or {}).get("size")

    def cursor_after(self, epoch: int, batches: int) -> Cursor:
        return Cursor(epoch, 0, batches)

    def rewind(self, epoch: int) -> None:
        self.cursor = Cursor(epoch)

    def parts(self) -> list[Any]:
        """The user's objects that it brings back to their position."""
        raise NotImplementedError

    def take_global_rng_digests(self) -> dict[str, int]:
        """Ends the pass. Gives, once, the digests of its copies of the global generators, where it has used them."""
        return {}

    def search_rngs_again(self) -> None:
        """For a loader that looks for the user's generators only once in a pass."""

    def close(self) -> None:
        """Ends the pass and its workers."""

    def __len__(self) -> int:
        """A sampler may draw to tell it, and a resume asks at other moments than the whole run did."""
        with preserved(global_rngs(self.surroundings.seeds().device).values()):
            return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError
