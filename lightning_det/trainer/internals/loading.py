"""Puts keyed loaders between Lightning's loops and the user's loaders."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_det.core.phases import Phase, Phases
from lightning_det.core.seeding import Seeding
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.kinds import inexact_because
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.objects.generators import Generators, digest, preserved, seed_by_name
from lightning_det.objects.keys import derive
from lightning_det.state.generators import ModelGenerators
from lightning_det.trainer.internals.patches import Mixin, Patches
from lightning_det.trainer.internals.position import Position
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

TRAIN, VAL = "train", "val"
SEED_VARIABLE = "PL_GLOBAL_SEED"
_IDLE = "idle"


class KeyedCombinedLoader(Mixin):
    """Still shows the user's loaders, and iterates them as ever for anyone but the loops."""

    _det: "Loading"
    _det_group: LoaderGroup | str | None = None

    def _as_lightning_has_it(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if not name.startswith("_det")} | {"_iterator": None}

    def __iter__(self) -> Any:
        self._det_group = group = self._det.starting
        if group is None:
            return super().__iter__()
        modes = in_namespace_of(self._det.trainer, "utilities.combined_loader._SUPPORTED_MODES")
        loaders = group.loaders if isinstance(group, LoaderGroup) else self.flattened
        self._iterator = iterator = modes[self._mode]["iterator"](loaders, self._limits)
        if isinstance(group, LoaderGroup):
            iter(iterator)
            iterator._idx = group.pulled
            if hasattr(iterator, "_consumed"):
                iterator._consumed = [loader.cursor.turn > 0 for loader in loaders]
        return self

    def __next__(self) -> Any:
        group = self._det_group
        if group is None:
            return super().__next__()
        if isinstance(group, str):
            raise StopIteration
        group.note_pull()
        batch = super().__next__()
        group.pulled += 1
        return batch

    def _state_dicts(self) -> list[Any]:
        # The group has each rank's position. Asking a StatefulDataLoader would start workers of its own.
        return []


class Loading:
    def __init__(
        self,
        trainer: "Trainer",
        phases: Phases,
        position: Position,
        seeding: Seeding,
        generators: ModelGenerators,
        patches: Patches,
        note_limit: Callable[[str, str], None],
        warn: Callable[[str], None],
    ) -> None:
        self.trainer = self._trainer = trainer
        self._phases, self._position, self._seeding = phases, position, seeding
        self._generators, self._patches, self._note_limit = generators, patches, note_limit
        self._loops: dict[str, Any] = {TRAIN: trainer.fit_loop, VAL: trainer.fit_loop.epoch_loop.val_loop}
        self.may_request_validation = True
        self.groups = {stage: LoaderGroup(stage) for stage in self._loops}
        self.starting: LoaderGroup | str | None = None
        self.flaw: str | None = None
        self._attached: dict[str, Any] = {}
        self._requests: dict[str, dict[str, Any]] = {}
        self._requests_to_repeat: dict[str, dict[str, Any]] = {}
        self._consumed_at_batch_start = 0

    def users_loaders(self) -> list[Any]:
        combined = self._loops[TRAIN]._combined_loader
        return combined.flattened if combined is not None else []

    def workers_of_streams(self) -> dict[str, int]:
        """Each worker batches its own share of a stream, so their number belongs to the environment."""
        return {
            f"num_workers of training stream {number}": loader.num_workers
            for number, loader in enumerate(self.users_loaders())
            if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
        }

    @contextmanager
    def _iterating(self, group: LoaderGroup | str) -> Iterator[None]:
        self.starting = group
        try:
            yield
        finally:
            self.starting = None

    def idle(self) -> Any:
        """Lightning starts the first epoch's workers before it knows the epoch. Meanwhile, that does nothing."""
        return self._iterating(_IDLE)

    @contextmanager
    def requesting(self, stage: str) -> Iterator[None]:
        """Around `train_dataloader()` or `val_dataloader()`, which a resume calls as the whole run did."""
        seeds, streams = self._seeding.seeds, self._generators
        self._attached.pop(stage, None)
        request = self._requests_to_repeat.pop(stage, {"epoch": self._trainer.current_epoch, "generators": {}})
        streams.set_states(request["generators"])
        held = streams.held()
        states, digests = streams.states(held), {name: digest(generator) for name, generator in held.items()}
        # Both hooks get one key, since whichever comes first may split the data for the two of them.
        key = derive("request", seeds.own, request["epoch"] * bool(self._trainer.reload_dataloaders_every_n_epochs))
        with (
            self._position.at_epoch(request["epoch"]),
            preserved(streams.globals.values()),
            _sampler_seed(seeds.shared),
        ):
            seed_by_name(streams.globals, key)
            yield
        used = {name: state for name, state in states.items() if digest(held[name]) != digests[name]}
        self._requests[stage] = {"epoch": request["epoch"], "generators": used}

    def attach(self, stage: str) -> LoaderGroup:
        combined, group = self._loops[stage]._combined_loader, self.groups[stage]
        self._patches.apply(stage, combined, KeyedCombinedLoader, self)
        if combined is not self._attached.get(stage):
            self._attached[stage] = combined
            group.attach(combined.flattened, self._seeding.seeds)
            for flaw in filter(None, map(inexact_because, combined.flattened)):
                self.flaw = flaw if stage == TRAIN else self.flaw
                self._note_limit(flaw, "Change that to have resumes exact.")
        return group

    def keyed_generators(self) -> list[Any]:
        return []

    def training_generators(self) -> Generators:
        return self.groups[TRAIN].generators()

    @contextmanager
    def validation_requests(self, *, allowed: bool) -> Iterator[None]:
        earlier, self.may_request_validation = self.may_request_validation, allowed
        try:
            yield
        finally:
            self.may_request_validation = earlier

    def confirm(self, *, thorough: bool) -> Confirmation:
        return Confirmation()

    def close(self) -> None:
        self.stop_workers()

    def note_data_changed(self) -> None:
        self.stop_workers()

    def repeat_sanity_request(self) -> None:
        pass

    def drop_loaders(self) -> None:
        for loop in self._loops.values():
            loop._combined_loader = None

    def start_training_epoch(self, fetcher: Any) -> None:
        group = self.attach(TRAIN)
        group.open(self._trainer.current_epoch)
        consumed = group.pulled
        with self._iterating(group):
            iter(fetcher)
        fetcher.fetched += consumed

    @contextmanager
    def starting_validation(self) -> Iterator[None]:
        group = self.attach(VAL)
        group.open(0)  # every pass sees the same randomness
        with self._iterating(group):
            yield

    def _consumed(self) -> int:
        return self.groups[TRAIN].pulled - len(getattr(self._loops[TRAIN]._data_fetcher, "batches", ()))

    def note_batch_start(self) -> None:
        self._consumed_at_batch_start = self._consumed()

    def stop_workers(self) -> None:
        for group in self.groups.values():
            group.close()

    def state_dict(self) -> dict[str, Any]:
        phase = self._phases.captured.phase
        consumed = self._consumed_at_batch_start if phase is Phase.BATCH_START else self._consumed()
        return {
            "position": self.groups[TRAIN].capture(consumed if self._position.epoch_has_batches_left(phase) else None),
            "keys": {stage: group.capture_keys() for stage, group in self.groups.items()},
            "requests": dict(self._requests),
            "validation_reloaded": self._loops[VAL]._last_val_dl_reload_epoch,
        }

    def expect(self, saved: dict[str, Any], *, seed_changed: bool) -> None:
        """Called when the checkpoint is loaded, which may come after a first request for the loaders."""
        self._requests_to_repeat = dict(saved["requests"])
        for stage, made in self._requests.items():
            if seed_changed or made["epoch"] != self._requests_to_repeat.get(stage, made)["epoch"]:
                self._loops[stage]._combined_loader = None
            else:
                self._requests_to_repeat.pop(stage, None)

    def repeat_validation_request(self) -> None:
        trainer, val_loop = self._trainer, self._loops[VAL]
        if VAL in self._requests_to_repeat and trainer.enable_validation:
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
        self._requests_to_repeat = {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._loops[VAL]._last_val_dl_reload_epoch = saved["validation_reloaded"]
        for stage, group in self.groups.items():
            group.restore_keys(saved["keys"][stage])
        self.groups[TRAIN].restore(saved["position"])


@contextmanager
def _sampler_seed(seed: int) -> Iterator[None]:
    """Lightning seeds the DistributedSampler that it adds from this variable."""
    earlier = os.environ.get(SEED_VARIABLE)
    os.environ[SEED_VARIABLE] = str(seed % 2**32)
    try:
        yield
    finally:
        os.environ.pop(SEED_VARIABLE, None)
        os.environ.update({} if earlier is None else {SEED_VARIABLE: earlier})
