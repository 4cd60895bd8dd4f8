"""The loaders of one loop, and their position as the loop sees it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from lightning_det.data.confirmation import Confirmation
from lightning_det.data.indexed import IndexedLoader
from lightning_det.data.kinds import resumable
from lightning_det.data.loader import TRAIN, Cursor, ResumableLoader, Surroundings
from lightning_det.objects.plain import packed_states, set_packed_states
from lightning_det.objects.rngs import Rngs, skip_one


class LoaderGroup:
    def __init__(self, surroundings: Surroundings, look_back: int) -> None:
        """`look_back` is how many batches may have been pulled and not trained on, and one more."""
        self.surroundings = surroundings
        self.loaders: list[ResumableLoader] = []
        self.pulled = 0
        self._before_pulls: deque[tuple[int, list[Cursor]]] = deque(maxlen=look_back)
        self._is_resuming = False
        self._has_uncounted_pass = False
        self._settled: tuple[dict[str, Any], dict[str, Any]] | None = None  # keys and states, past our own draws

    def attach(self, loaders: Sequence[Any]) -> None:
        """A loader that is given again keeps what it has carried so far."""
        earlier = {(item.number, id(item.loader)): item for item in self.streams}
        kept = [earlier.get((number, id(loader))) for number, loader in enumerate(loaders)]
        for loader in (item for item in self.loaders if item not in kept):
            loader.close()
        self.loaders = [
            kept[number] or resumable(item, number, self.surroundings) for number, item in enumerate(loaders)
        ]
        self.surroundings.rng_keys.enrol(self.keyed_rngs())
        self._before_pulls.clear()

    @property
    def streams(self) -> list[ResumableLoader]:
        return [loader for loader in self.loaders if not isinstance(loader, IndexedLoader)]

    def ids_of_samplers(self) -> set[int]:
        return {id(part) for loader in self.loaders if loader not in self.streams for part in loader.parts()}

    def ids_of_streams(self) -> set[int]:
        return {id(part) for loader in self.streams for part in loader.parts()}

    def workers_of_streams(self) -> dict[str, int]:
        """Each worker batches its own share of a stream, so their number belongs to the environment."""
        streams = [item for item in self.streams if isinstance(item.loader, DataLoader)]
        return {f"num_workers of training stream {item.number}": item.loader.num_workers for item in streams}

    def keyed_rngs(self) -> Rngs:
        return _rngs([loader for loader in self.loaders if isinstance(loader, IndexedLoader)])

    def rngs_of_streams(self) -> Rngs:
        return _rngs(self.streams)

    @property
    def is_between_passes(self) -> bool:
        """False where a resume is about to go on inside one."""
        return not self._is_resuming

    def open(self, epoch: int, stream_keys: Callable[[], dict[str, int]]) -> None:
        """Starts an epoch, or goes on with the one that was restored."""
        self._before_pulls.clear()
        if not self._is_resuming:
            self.pulled = 0
            for loader in self.loaders:
                loader.rewind(epoch)
            self.surroundings.stream_keys = stream_keys() if self.streams else {}
            self._has_uncounted_pass = True
            if self.surroundings.stage == TRAIN:
                self._count_pass()
        self._is_resuming = False

    def _count_pass(self) -> None:
        """A validation's is counted at its first batch, as hooks run between its opening and that."""
        self._has_uncounted_pass = False
        keys = self.surroundings.rng_keys
        goes_by_epoch = (
            self.surroundings.stage == TRAIN and not self.surroundings.seeds().rules.training_rngs_count_passes
        )
        if keys.keys and not goes_by_epoch:
            keys.begin_pass(self.keyed_rngs(), self._ids_left_alone())

    def _ids_left_alone(self) -> set[int]:
        return set(map(id, self.surroundings.training_rngs().values()))

    def before_pull(self) -> None:
        if self._has_uncounted_pass:
            self._count_pass()
        self._before_pulls.append((self.pulled, [loader.cursor for loader in self.loaders]))
        for observer in self.surroundings.observers:
            observer.on_pull_due()

    def batches(self) -> Iterator[Any]:
        """Starts the open pass of a group that has one loader."""
        return self._counted(iter(self.loaders[0]))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.before_pull()
        for batch in batches:
            self.pulled += 1
            yield batch
            self.before_pull()

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()

    def use_up_rngs(self) -> None:
        """Keyed use leaves a generator as it was, and a later fit that is given it again would repeat this one."""
        self._settled = self.stored_keys(), self.stored_rngs()  # a script may save after the fit
        self.surroundings.rng_keys.move_back(self.keyed_rngs())
        indexed = [loader for loader in self.loaders if isinstance(loader, IndexedLoader)]
        used = {id(item): item for loader in indexed for item in loader.used_up_by_a_pass().values()}
        for rng in used.values():
            skip_one(rng)

    @contextmanager
    def keeping_keys(self) -> Iterator[None]:
        """A validation borrows the generators, and a save inside it must not take that for a new seed."""
        outer = self._settled
        self._settled = (self.stored_keys(), self.stored_rngs())
        try:
            yield
        finally:
            self._settled = outer

    def stored_keys(self) -> dict[str, dict[str, int]]:
        if self._settled:
            return self._settled[0]
        known = self.surroundings.rng_keys
        known.follow(self.keyed_rngs())
        return {"keys": dict(known.keys), "passes": dict(known.passes)}

    def stored_rngs(self) -> dict[str, Any]:
        """After `stored_keys`: those that a hook has drawn from. It will go on from there."""
        if self._settled:
            return self._settled[1]
        if not (moved := self.surroundings.rng_keys.moved):  # each validation asks, and a search is slow
            return {}
        return packed_states({name: item for name, item in self.keyed_rngs().items() if name in moved})

    def restore_rngs(self, states: dict[str, Any], restored: Rngs) -> None:
        """Before `restore_keys`. Those that are `restored` already may be meant to be from before the save."""
        done = set(map(id, restored.values()))
        set_packed_states({name: item for name, item in self.keyed_rngs().items() if id(item) not in done}, states)
        self.surroundings.rng_keys.moved |= states.keys()

    def restore_keys(self, stored: dict[str, dict[str, int]], seeded_anew: Collection[int] = ()) -> None:
        """`seeded_anew` has the ids of generators that the script has seeded or built for the next pass already."""
        known = self.surroundings.rng_keys
        # A generator that is made on first use has no key in the whole run, though a resume may have restored it.
        rngs = {name: rng for name, rng in self.keyed_rngs().items() if name in known.keys or name in stored["keys"]}
        known.load(stored["keys"], stored["passes"])
        known.enrol(rngs)
        if known.passes:
            known.move_as_before(rngs, {*seeded_anew, *self._ids_left_alone()})

    def stored_position(self, consumed: int | None) -> dict[str, Any]:
        """The position after `consumed` batches of the epoch, or with None, what an ended epoch left behind."""
        if consumed is None:
            return {"ended": [loader.state_between_passes() for loader in self.loaders]}
        cursors = dict(self._before_pulls).get(consumed, [loader.cursor for loader in self.loaders])
        stored = [loader.stored(cursor) for loader, cursor in zip(self.loaders, cursors, strict=True)]
        return {"pulled": consumed, "cursors": stored, "stream_keys": dict(self.surroundings.stream_keys)}

    def restore_position(self, position: dict[str, Any], epoch: int, stream_keys: Callable[[], dict[str, int]]) -> None:
        if "ended" in position:
            for loader, left in zip(self.loaders, position["ended"], strict=False):
                loader.resume_after(left)
            return
        self.pulled = position["pulled"]
        self._is_resuming = True
        self.surroundings.stream_keys = position.get("stream_keys") or (stream_keys() if self.streams else {})
        fits = len(position["cursors"]) == len(self.loaders)
        for number, loader in enumerate(self.loaders):
            loader.resume_at(Cursor(*position["cursors"][number]) if fits else loader.cursor_after(epoch, self.pulled))

    def has_only_the_rest(self, position: dict[str, Any]) -> bool:
        cursors = zip(self.loaders, position.get("cursors", ()), strict=False)
        return any(loader.has_only_the_rest(Cursor(*cursor)) for loader, cursor in cursors)

    def confirm(self, *, thorough: bool) -> Confirmation:
        return Confirmation.of_all([loader.confirm(thorough=thorough) for loader in self.loaders])


def _rngs(loaders: list[ResumableLoader]) -> Rngs:
    return {name: rng for loader in loaders for name, rng in loader.rngs().items()}
