"""What every keyed loader has: passes, their keys, and a cursor to resume at."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_det.data.batch_loader import BatchLoader
from lightning_det.data.drift import Drift
from lightning_det.data.keying import PassKeys, Seeds
from lightning_det.objects.generator_keys import GeneratorKeys
from lightning_det.objects.generators import Generators
from lightning_det.objects.keys import derive
from lightning_det.objects.search import find_generators


class Cursor(NamedTuple):
    """A place in a loader. A loader makes several passes in an epoch when it is cycled beside a longer one."""

    epoch: int
    turn: int = -1
    offset: int = 0
    drift: dict[tuple[str, str], Any] | None = None  # as the pass began
    stream: Any = None


@dataclass(frozen=True)
class Site:
    """Where a loader stands in a run."""

    stage: str
    number: int
    seeds: Seeds
    generator_keys: GeneratorKeys = field(compare=False)

    def qualified(self, generators: Generators) -> Generators:
        return {f"{self.stage}[{self.number}].{name}": generator for name, generator in generators.items()}


class KeyedLoader:
    """Iterated in the place of the user's loader, which stays as it is."""

    drift: Drift
    batch_loader: BatchLoader | None = None

    def __init__(self, loader: Any, site: Site) -> None:
        self.loader = loader
        self.site = site
        self.cursor = Cursor(0)
        self._resuming = False

    def roots(self) -> dict[str, Any]:
        """Where the user's generators may be."""
        raise NotImplementedError

    def _batches(self, keys: PassKeys) -> Generator[Any, None, None]:
        """The batches from `self.cursor` on, which moves along."""
        raise NotImplementedError

    @property
    def outlives_its_pass(self) -> bool:
        """Whether the next epoch depends on where this one stopped, in a way that attributes do not show."""
        return False

    def cursor_after(self, epoch: int, batches: int) -> Cursor:
        return Cursor(epoch, 0, batches)

    def generators(self) -> Generators:
        return self.site.qualified(find_generators(self.roots()))

    def rewind(self, epoch: int) -> None:
        self.cursor, self._resuming = Cursor(epoch), False

    def move_to(self, cursor: Cursor) -> None:
        self.cursor, self._resuming = cursor, cursor.turn >= 0
        self.drift.restore(cursor.drift or {}, self.site.seeds.device)

    def close(self) -> None:
        """Ends the pass and its workers. The next pass starts new ones, which see the dataset as it is then."""
        if self.batch_loader:
            self.batch_loader.stop_workers()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self.cursor = Cursor(self.cursor.epoch, self.cursor.turn + 1, 0, self.drift.capture())
        self._resuming = False
        return self._batches(self._pass_keys())

    def _pass_keys(self) -> PassKeys:
        site, found = self.site, find_generators(self.roots())
        qualified = site.qualified(found)
        keys = site.generator_keys.follow(qualified)
        private = {name: keys[full] for name, full in zip(found, qualified, strict=True) if full in keys}
        # PyTorch seeds workers from `generator=`, so loaders that are paired by it share their augmentations too.
        identity = derive(site.stage, private.get("generator", site.number))
        return PassKeys(site.seeds, identity, derive(site.stage, self.cursor.epoch, self.cursor.turn), private)

    def _worker_key(self, keys: PassKeys) -> int:
        # Persistent workers keep their seed, so it must not depend on the epoch in which they were started.
        moment = 0 if self.loader.persistent_workers else keys.moment
        return derive("workers", keys.seeds.own, keys.loader, moment)
