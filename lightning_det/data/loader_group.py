"""The keyed loaders of one loop, and their position as the loop sees it."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from lightning_det.data.keying import Seeds
from lightning_det.data.kinds import keyed
from lightning_det.data.loader import Cursor, KeyedLoader, Site
from lightning_det.objects.generator_keys import GeneratorKeys
from lightning_det.objects.generators import Generators

# Lightning may hold one prefetched batch, and one more whose step has not begun.
_LOOK_BACK = 3


class LoaderGroup:
    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.loaders: list[KeyedLoader] = []
        self.generator_keys = GeneratorKeys()
        self.pulled = 0
        self._at_opening: dict[str, Any] = {}
        self._before_pulls: deque[tuple[int, list[Cursor]]] = deque(maxlen=_LOOK_BACK)
        self._resume: dict[str, Any] | None = None

    def attach(self, loaders: Sequence[Any], seeds: Seeds) -> None:
        self.close()
        sites = (Site(self.stage, number, seeds, self.generator_keys) for number in range(len(loaders)))
        self.loaders = list(map(keyed, loaders, sites))
        self.generator_keys.enrol(self.generators())
        self._before_pulls.clear()

    def generators(self) -> Generators:
        return {name: generator for loader in self.loaders for name, generator in loader.generators().items()}

    def open(self, epoch: int) -> None:
        """Starts an epoch, or goes on with the one that `restore` was given."""
        resume, self._resume = self._resume, None
        self._at_opening = resume or self.capture(None)
        self.pulled = resume["pulled"] if resume else 0
        self._before_pulls.clear()
        for number, loader in enumerate(self.loaders):
            loader.rewind(epoch)
            if resume and len(resume["cursors"]) == len(self.loaders):
                loader.move_to(Cursor(*resume["cursors"][number]))
            elif resume:
                loader.move_to(loader.cursor_after(epoch, self.pulled))

    def note_pull(self) -> None:
        self._before_pulls.append((self.pulled, [loader.cursor for loader in self.loaders]))

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()

    def capture_keys(self) -> dict[str, int]:
        self.generator_keys.follow(self.generators())
        return dict(self.generator_keys.keys)

    def restore_keys(self, keys: dict[str, int]) -> None:
        self.generator_keys.load(keys)
        self.generator_keys.enrol(self.generators())

    def capture(self, consumed: int | None) -> dict[str, Any]:
        """The position after `consumed` batches of the epoch, or with None, what an ended epoch left behind."""
        if consumed is None:
            return {"ended": [self._left_behind(number) for number in range(len(self.loaders))]}
        if consumed == 0:
            return self._at_opening
        cursors = dict(self._before_pulls).get(consumed, [loader.cursor for loader in self.loaders])
        return {"pulled": consumed, "cursors": list(map(tuple, cursors))}

    def _left_behind(self, number: int) -> dict[str, Any]:
        loader = self.loaders[number]
        if loader.outlives_its_pass and self._before_pulls:
            return {"before_last_pull": tuple(self._before_pulls[-1][1][number])}
        return {"drift": loader.drift.capture()}

    def restore(self, position: dict[str, Any]) -> None:
        if "ended" not in position:
            self._resume = position
            return
        for loader, left in zip(self.loaders, position["ended"], strict=False):
            loader.drift.restore(left.get("drift", {}), loader.site.seeds.device)
        if any("before_last_pull" in left for left in position["ended"]):
            self._repeat_last_pull(position["ended"])

    def _repeat_last_pull(self, ended: list[dict[str, Any]]) -> None:
        """Loading a state leaves many loaders waiting to resume. One real pull leaves them as the epoch did."""
        repeated = [
            (loader, Cursor(*left["before_last_pull"]))
            for loader, left in zip(self.loaders, ended, strict=False)
            if "before_last_pull" in left
        ]
        for loader, cursor in repeated:
            loader.move_to(cursor)
        self.note_pull()
        for loader, _ in repeated:
            next(iter(loader), None)
