"""The loaders that the script passes to `batches`. Each is known only when its pass begins, and is restored then."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_det.core.observer import HookObserver
from lightning_det.core.run import Run
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.keying import Seeds
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.data.streams.wrapped import has_persistent_workers
from lightning_det.loop.loader_numbers import LoaderNumbers
from lightning_det.loop.position import LoopPosition
from lightning_det.loop.script_changes import ScriptChanges
from lightning_det.loop.variables import Variables
from lightning_det.loop.wrapped_loaders import Unwrapped, lasting_parts_of, rank_of_samplers, unwrapped
from lightning_det.objects.contents import is_opaque_iterator
from lightning_det.objects.rngs import digest


@dataclass
class _Source:
    """One of the script's loaders, or the series of those that it builds anew for one place in the epoch."""

    group: LoaderGroup
    wrapped: Unwrapped | None = None
    is_steady: bool | None = None  # whether each pass had the same loader; None before the second
    next_epoch: int = 0
    at_pass_start: dict[str, Any] | None = None  # the position to save, for a loader that a resume reads again
    stored: dict[str, Any] | None = None  # until it is restored


class Loading:
    """The component "data" of a loop."""

    def __init__(
        self, run: Run, position: LoopPosition, variables: Variables, numbers: LoaderNumbers, observer: HookObserver
    ) -> None:
        self._observer = observer
        self._run = run
        self._model = run.host.model
        self._ranks = run.ranks
        self._position = position
        self._variables = variables
        self._numbers = numbers
        self._sources: dict[int, _Source] = {}
        self._places_to_confirm: set[int] = set()
        self._of_epoch: list[Any] = []
        self._current: _Source | None = None
        self._since_restore: ScriptChanges | None = None
        self._data_rank: int | None = None
        self._is_resuming_pass = False

    def _source(self, number: int) -> _Source:
        if number not in self._sources:
            # Accelerate may read for all ranks, and one batch ahead.
            group = self._run.data.add_group(number, seeds=self._seeds, read_ahead=2 * self._ranks.size + 2)
            self._sources[number] = _Source(group)
        return self._sources[number]

    def _seeds(self) -> Seeds:
        """Ranks that read alike and are seeded alike also augment alike."""
        seeds = self._run.seeding.seeds
        by_seed = self._ranks.rank if seeds.apart else 0
        return replace(seeds, data_rank=by_seed if self._data_rank is None else self._data_rank)

    def loaders(self) -> list[Any]:
        return [source.wrapped.loader for source in self._sources.values() if source.wrapped]

    def begin_epoch(self) -> None:
        self._of_epoch = []

    def watch_script(self) -> None:
        """A loader that has yet to be given is restored only then, and what the script does to it meanwhile stays."""
        is_awaited = any(source.stored for source in self._sources.values())
        self._since_restore = ScriptChanges(self._variables.data(), self._model) if is_awaited else None

    def place_of(self, given: Any) -> int:
        """The loader's place among the epoch's loaders. Called once for each pass, skipped or not."""
        loader = unwrapped(given)[0].loader
        self._of_epoch = [*self._of_epoch, loader] if self._position.counts.is_in_epoch else [loader]
        return next(place for place, item in enumerate(self._of_epoch) if item is loader)

    def batches(self, given: Any, resume: Callable[[], None] | None, saved: Any) -> Generator[Any, None, None]:
        """With `resume`, which restores the run, it goes on inside the pass that the `saved` state has."""
        wrapped, shown = unwrapped(given)
        place = self.place_of(given)
        number = self._numbers.number_of(wrapped.loader, place)
        source = self._source(number)
        self._current = source
        own = saved.get(number) if resume else None
        if own:
            wrapped.load_state_dict(own["wrapper"])
        wrapped.prepare(self._ranks)
        if not self._variables.name_of(wrapped.loader):
            self._run.user_state.watch.adopt_new_loader([given, wrapped.loader])
        self._attach(source, wrapped)
        if own:
            source.next_epoch = own["next_epoch"] - 1
        elif place in self._places_to_confirm:  # by the place, since ranks may choose other loaders for it
            self._run.confirm_late_data(partial(self._restore_between_passes, source))
        else:
            self._restore_between_passes(source, thorough=False)
        self._places_to_confirm.discard(place)
        epoch = self._position.epoch_of_pass
        source.next_epoch = max(source.next_epoch, epoch) + 1

        def start() -> Iterator[Any]:
            if resume:
                self._is_resuming_pass = True
                resume()
                self._places_to_confirm.discard(place)
            self._run.data.open_pass(source.group, self._position.counts.all_passes - 1)
            self._observer.on_training_data(source.group)
            batches = source.group.batches()
            source.at_pass_start = source.group.stored_position(0) if wrapped.is_read_again else None
            return batches

        with closing(shown(wrapped.batches(start, epoch, source.next_epoch - 1))) as batches:  # type: ignore[type-var]
            yield from batches
        self._run.seeding.end_pass(source.group)

    def pulls_of_batch(self) -> range:
        """The numbers of the pulls from the present loader that went into the batch that is running."""
        source = self._current
        if not (source and source.wrapped and self._position.counts.is_in_pass):
            return range(0)
        done = self._position.counts.batches_in_pass
        return range(source.wrapped.pulled_for(done), min(source.wrapped.pulled_for(done + 1), source.group.pulled))

    def _attach(self, source: _Source, wrapped: Unwrapped) -> None:
        loader = wrapped.loader
        is_same = bool(source.wrapped and source.wrapped.loader is loader)
        if source.wrapped:
            source.is_steady = source.is_steady is not False and is_same
        source.wrapped = wrapped
        self._data_rank = rank_of_samplers(loader)
        if not is_same:
            self._run.data.attach(source.group, [loader])
            self._check_for_hidden_workers(loader)

    def _check_for_hidden_workers(self, loader: Any) -> None:
        is_made_for_pass = self._position.counts.is_in_epoch and not self._variables.name_of(loader)
        if is_made_for_pass and is_opaque_iterator(loader) and has_persistent_workers(loader):
            self._run.reporting.name_limit(
                "loop.batches was given an iterator, such as a zip, that hides a loader with persistent workers",
                "Pass the loader itself, or set persistent_workers=False",
            )

    def _take_stored(self, source: _Source, seeded_anew: Collection[int] = ()) -> dict[str, Any]:
        stored = source.stored
        source.stored = None
        assert stored
        source.is_steady = stored["is_steady"]
        source.group.restore_keys(stored["keys"], seeded_anew)
        if not any(other.stored for other in self._sources.values()):
            self._since_restore = None
        return stored

    def _restore_position(self, source: _Source, stored: dict[str, Any], *, thorough: bool) -> Confirmation:
        self._run.data.restore_position(source.group, stored["position"], self._position.counts.all_passes - 1)
        return source.group.confirm(thorough=thorough)

    def _restore_between_passes(self, source: _Source, *, thorough: bool) -> Confirmation:
        """The last pass can be compared only with a loader that the script is known to leave alone."""
        if not (source.wrapped and source.stored):
            return Confirmation()
        loader = source.wrapped.loader
        changes = self._since_restore or ScriptChanges({}, self._model)
        is_named = any(map(self._variables.name_of, lasting_parts_of(loader)))
        is_hidden = source.stored["is_steady"] and not is_named
        # The user's state has restored the rngs of a named loader. So one that is at its seed was seeded anew since.
        rngs = source.group.keyed_rngs()
        stored = self._take_stored(source, () if is_hidden else set(map(id, rngs.values())))
        source.next_epoch = stored["next_epoch"]
        found = Confirmation()
        with changes.kept(loader) as changed:
            if (is_named or is_hidden) and "ended" in stored["position"]:
                source.wrapped.repeat_set_epoch(source.next_epoch - 1)
                is_comparable = stored["is_steady"] and not changed
                found = self._restore_position(source, stored, thorough=thorough and bool(is_comparable))
                found = found if is_comparable else Confirmation()
        seeds = {name: digest(item) for name, item in rngs.items() if any(item is other for other in changed)}
        known = source.group.stored_keys()
        source.group.restore_keys(known | {"keys": known["keys"] | seeds}, set(map(id, rngs.values())))
        return found

    def confirm(self, *, thorough: bool) -> Confirmation:
        """Brings the loader of a resumed pass to its position. Any other loader waits for its next pass."""
        source = self._current
        is_due = self._is_resuming_pass
        self._is_resuming_pass = False
        if not (is_due and source and source.stored):
            return Confirmation()
        stored = self._take_stored(source)
        return self._restore_position(source, stored, thorough=thorough)

    def state_dict(self) -> dict[int, Any]:
        counts = self._position.to_resume_at()
        inside = self._current if counts.is_in_pass else None
        return {
            number: source.stored or _state_of(source, counts.batches_in_pass if source is inside else None)
            for number, source in self._sources.items()
        }

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._places_to_confirm = {number for number in state if number >= 0}
        for number, stored in state.items():
            self._source(number).stored = stored


def _state_of(source: _Source, batches: int | None) -> dict[str, Any]:
    """A loader's state after that many batches of its pass, or with None after the pass."""
    group = source.group
    wrapped = source.wrapped
    assert wrapped
    if batches is None:
        position = group.stored_position(None)
    else:
        position = source.at_pass_start or group.stored_position(min(wrapped.pulled_for(batches), group.pulled))
    return {
        "position": position,
        "wrapper": None if batches is None else wrapped.state_dict(batches),
        "keys": group.stored_keys(),
        "is_steady": source.is_steady,
        "next_epoch": source.next_epoch,
    }
