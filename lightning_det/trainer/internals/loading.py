"""Puts resumable loaders between Lightning's loops and the user's loaders."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_det.core.entry import Snapshot
from lightning_det.core.run import Run
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.loader import TRAIN, VAL
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.objects.rngs import global_rngs, preserved
from lightning_det.trainer.internals.patches import Mixin, Patches
from lightning_det.trainer.internals.position import FitPosition
from lightning_det.trainer.namespaces import in_namespace_of
from lightning_det.trainer.phases import FitPoint
from lightning_det.trainer.requests import Requests

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_IDLE = "idle"  # stands for a group, while Lightning iterates a loader too early


class KeyedCombinedLoader(Mixin):
    """Still shows the user's loaders, and iterates them as ever for anyone but the loops."""

    _det: "Loading"
    _det_group: LoaderGroup | str | None = None

    def _det_as_lightning_has_it(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if not name.startswith("_det")} | {"_iterator": None}

    def __iter__(self) -> Any:
        group = self._det.starting
        self._det_group = group
        if group is None:
            return super().__iter__()
        modes = in_namespace_of(self._det.trainer, "utilities.combined_loader._SUPPORTED_MODES")
        loaders = group.loaders if isinstance(group, LoaderGroup) else self.flattened
        iterator = modes[self._mode]["iterator"](loaders, self._limits)
        self._iterator = iterator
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
        group.before_pull()
        batch = super().__next__()
        group.pulled += 1
        return batch

    def _state_dicts(self) -> list[Any]:
        # The group has each rank's position. Asking a StatefulDataLoader would start workers of its own.
        return []


class Loading:
    """The component "data" of a fit."""

    def __init__(self, trainer: "Trainer", run: Run, position: FitPosition, patches: Patches) -> None:
        self.trainer = trainer
        self.may_request_validation = True
        self.starting: LoaderGroup | str | None = None  # what a combined loader iterates now
        self._run = run
        self._seeding = run.seeding
        self._position = position
        self._patches = patches
        self._loops: dict[str, Any] = {TRAIN: trainer.fit_loop, VAL: trainer.fit_loop.epoch_loop.val_loop}
        shows_progress = trainer.progress_bar_callback is not None
        # Lightning may hold one prefetched batch, and one more whose step has not begun.
        self.groups = {
            stage: run.data.add_group(stage, stage, shows_progress=shows_progress, read_ahead=2)
            for stage in self._loops
        }
        self._requests = Requests(trainer, run, position.at_epoch)
        self._attached: dict[str, Any] = {}
        self._consumed_at_batch_start = 0
        self._flaw_of_streams: str | None = None
        self._resumed_length: Any = None

    def users_loaders(self) -> list[Any]:
        combined = self._loops[TRAIN]._combined_loader
        return combined.flattened if combined is not None else []

    @contextmanager
    def _iterating(self, group: LoaderGroup | str) -> Iterator[None]:
        self.starting = group
        try:
            yield
        finally:
            self.starting = None

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Lightning starts the first epoch's workers before it knows the epoch. In this block, no loader starts."""
        with self._iterating(_IDLE), preserved(global_rngs(self._seeding.seeds.device).values()):
            yield

    @contextmanager
    def requesting(self, stage: str) -> Iterator[None]:
        """Lightning iterates the training loader as soon as it has it, which is too early, as in `idle`."""
        self._attached.pop(stage, None)
        with self._requests.making(stage), self._iterating(_IDLE) if stage == TRAIN else nullcontext():
            yield

    @contextmanager
    def validation_requests(self, *, allowed: bool) -> Iterator[None]:
        earlier = self.may_request_validation
        self.may_request_validation = allowed
        try:
            yield
        finally:
            self.may_request_validation = earlier

    def attach(self, stage: str) -> LoaderGroup:
        combined = self._loops[stage]._combined_loader
        group = self.groups[stage]
        self._patches.apply(stage, combined, KeyedCombinedLoader, self)
        if combined is not self._attached.get(stage):
            self._attached[stage] = combined
            self._run.data.attach(group, combined.flattened)
        return group

    def attach_validation(self) -> None:
        if self._loops[VAL]._combined_loader is not None:
            self.attach(VAL)

    def drop_loaders(self) -> None:
        for loop in self._loops.values():
            loop._combined_loader = None

    def start_training_epoch(self, fetcher: Any) -> None:
        group = self.attach(TRAIN)
        self._run.data.open_pass(group, self.trainer.current_epoch)
        consumed = group.pulled
        with self._iterating(group):
            iter(fetcher)
        fetcher.fetched += consumed
        if self._resumed_length:
            fetcher.length = self._resumed_length
            fetcher.done = False
            self._resumed_length = None

    def end_training_epoch(self) -> None:
        self._seeding.end_pass(self.groups[TRAIN])

    @contextmanager
    def starting_validation(self) -> Iterator[None]:
        group = self.attach(VAL)
        self._run.data.open_validation(group, self._run.validations.moment)
        with self._iterating(group):
            yield

    def consumed_in_batch(self) -> range:
        return range(self._consumed_at_batch_start, self._consumed())

    def _consumed(self) -> int:
        return self.groups[TRAIN].pulled - len(getattr(self._loops[TRAIN]._data_fetcher, "batches", ()))

    def begin_batch(self) -> None:
        self._consumed_at_batch_start = self._consumed()

    def state_at(self, point: FitPoint) -> dict[str, Any]:
        fit_loop = self._loops[TRAIN]
        consumed = self._consumed_at_batch_start if point.loads_batch_again else self._consumed()
        validation = self.groups[VAL]
        return {
            "position": self.groups[TRAIN].stored_position(
                consumed if point.loads_batch_again or self._position.epoch_has_batches_left(point.phase) else None
            ),
            "validation": validation.stored_position(None) if validation.streams else None,
            "keys": {stage: group.stored_keys() for stage, group in self.groups.items()},
            "generators": self.groups[TRAIN].stored_rngs(),
            "requests": self._requests.state_dict(),
            "validation_reloaded": self._loops[VAL]._last_val_dl_reload_epoch,
            "length": [fit_loop.max_batches, vars(self.trainer).get("val_check_batch")],
        }

    def expect(self, snapshot: Snapshot, *, seed_changed: bool) -> None:
        """Called when the checkpoint is loaded, which may come after a first request for the loaders."""
        for stage in self._requests.expect(
            snapshot["data"]["requests"], snapshot["user_state"], seed_changed=seed_changed
        ):
            self._loops[stage]._combined_loader = None

    def repeat_sanity_request(self) -> None:
        """If the sanity check called `val_dataloader()` first, a resume must too: that hook may split the data."""
        if self._requests.is_next(VAL):
            self.repeat_validation_request()

    def repeat_validation_request(self) -> None:
        trainer = self.trainer
        if self._requests.is_due(VAL) and trainer.enable_validation:
            trainer.validating = True
            self._loops[VAL].setup_data()
            trainer.training = True
        self.may_request_validation = False  # an uninterrupted run would not have asked for the loaders by now

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.may_request_validation = True
        self._flaw_of_streams = state.get("flaw_of_streams")  # only `compat` gives one
        self._requests.forget_expected()
        self._loops[VAL]._last_val_dl_reload_epoch = state["validation_reloaded"]
        self.attach_validation()
        self.groups[TRAIN].restore_rngs(state["generators"], self._run.rngs.held())
        for stage, position in ((TRAIN, state["position"]), (VAL, state["validation"])):
            self.groups[stage].restore_keys(state["keys"][stage])
            if position:
                self._run.data.restore_position(self.groups[stage], position, self.trainer.current_epoch)
        self._restore_length(state)

    def _restore_length(self, state: dict[str, Any]) -> None:
        """A loader that reports only the rest of its pass as its length would make Lightning end the epoch early."""
        fit_loop = self._loops[TRAIN]
        length, validation_interval = state["length"]
        if self.groups[TRAIN].has_only_the_rest(state["position"]) and fit_loop.max_batches < length < float("inf"):
            fit_loop.max_batches = length
            fit_loop._combined_loader.limits = length
            self._resumed_length = length
            vars(self.trainer)["val_check_batch"] = validation_interval

    def confirm(self, *, thorough: bool) -> Confirmation:
        self.groups[VAL].confirm(thorough=False)
        confirmation = self.groups[TRAIN].confirm(thorough=thorough)
        has_stream = any(group.streams for group in self.groups.values())
        return replace(confirmation, flaw=self._flaw_of_streams if has_stream else None)
