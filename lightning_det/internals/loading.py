"""Puts keyed loaders between Lightning's loops and the user's loaders."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_det.internals.patches import Mixin
from lightning_det.internals.position import BATCH_START
from lightning_det.namespaces import in_namespace_of
from lightning_det.resume.data.feed import Feed
from lightning_det.resume.data.kinds import inexact_because
from lightning_det.resume.generators import digest, preserved, seed_by_name
from lightning_det.resume.keys import derive

if TYPE_CHECKING:
    from lightning_det.run import Run

TRAIN, VAL = "train", "val"
SEED_VARIABLE = "PL_GLOBAL_SEED"
_IDLE = "idle"


class KeyedCombinedLoader(Mixin):
    """Still shows the user's loaders, and iterates them as ever for anyone but the loops."""

    _det_feed: Feed | str | None = None

    def __iter__(self) -> Any:
        self._det_feed = feed = self._det.loading.starting
        if feed is None:
            return super().__iter__()
        modes = in_namespace_of(self._det.trainer, "utilities.combined_loader._SUPPORTED_MODES")
        loaders = feed.loaders if isinstance(feed, Feed) else self.flattened
        self._iterator = iterator = modes[self._mode]["iterator"](loaders, self._limits)
        if isinstance(feed, Feed):
            iter(iterator)
            iterator._idx = feed.pulled
            if hasattr(iterator, "_consumed"):
                iterator._consumed = [loader.cursor.turn > 0 for loader in loaders]
        return self

    def __next__(self) -> Any:
        feed = self._det_feed
        if feed is None:
            return super().__next__()
        if isinstance(feed, str):
            raise StopIteration
        feed.note_pull()
        batch = super().__next__()
        feed.pulled += 1
        return batch

    def _state_dicts(self) -> list[Any]:
        # The feed has each rank's position. Asking a StatefulDataLoader would start workers of its own.
        return []


class Loading:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self._loops = {TRAIN: run.trainer.fit_loop, VAL: run.trainer.fit_loop.epoch_loop.val_loop}
        self.feeds = {stage: Feed(stage) for stage in self._loops}
        self.starting: Feed | str | None = None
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
    def _iterating(self, feed: Feed | str) -> Iterator[None]:
        self.starting = feed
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
        run, streams = self._run, self._run.streams
        request = self._requests_to_repeat.pop(stage, {"epoch": self._trainer.current_epoch, "generators": {}})
        streams.set_states(request["generators"])
        held = streams.held()
        states, digests = streams.states(held), {name: digest(generator) for name, generator in held.items()}
        # Both hooks get one key, since whichever comes first may split the data for the two of them.
        key = derive("request", run.seeds.own, request["epoch"] * bool(self._trainer.reload_dataloaders_every_n_epochs))
        with (
            run.position.at_epoch(request["epoch"]),
            preserved(streams.globals.values()),
            _sampler_seed(run.seeds.shared),
        ):
            seed_by_name(streams.globals, key)
            yield
        used = {name: state for name, state in states.items() if digest(held[name]) != digests[name]}
        self._requests[stage] = {"epoch": request["epoch"], "generators": used}

    def attach(self, stage: str) -> Feed:
        combined, feed = self._loops[stage]._combined_loader, self.feeds[stage]
        self._run.patches.apply(stage, combined, KeyedCombinedLoader)
        if combined is not self._attached.get(stage):
            self._attached[stage] = combined
            feed.attach(combined.flattened, self._run.seeds)
            for flaw in filter(None, map(inexact_because, combined.flattened)):
                self.flaw = flaw if stage == TRAIN else self.flaw
                self._run.note_limit(flaw, "Change that to have resumes exact.")
        return feed

    def forget(self, stage: str) -> None:
        self._attached.pop(stage, None)

    def drop_loaders(self) -> None:
        for loop in self._loops.values():
            loop._combined_loader = None

    def start_training_epoch(self, fetcher: Any) -> None:
        feed = self.attach(TRAIN)
        feed.open(self._trainer.current_epoch)
        consumed = feed.pulled
        with self._iterating(feed):
            iter(fetcher)
        fetcher.fetched += consumed

    @contextmanager
    def starting_validation(self) -> Iterator[None]:
        feed = self.attach(VAL)
        feed.open(0)  # every pass sees the same randomness
        with self._iterating(feed):
            yield

    def _consumed(self) -> int:
        return self.feeds[TRAIN].pulled - len(getattr(self._loops[TRAIN]._data_fetcher, "batches", ()))

    def note_batch_start(self) -> None:
        self._consumed_at_batch_start = self._consumed()

    def stop_workers(self) -> None:
        for feed in self.feeds.values():
            feed.close()

    def capture(self, phase: str) -> dict[str, Any]:
        consumed = self._consumed_at_batch_start if phase == BATCH_START else self._consumed()
        return {
            "position": self.feeds[TRAIN].capture(
                consumed if self._run.position.epoch_has_batches_left(phase) else None
            ),
            "keys": {stage: feed.capture_keys() for stage, feed in self.feeds.items()},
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

    def repeat_validation_request(self, saved: dict[str, Any]) -> None:
        trainer, val_loop = self._trainer, self._loops[VAL]
        if VAL in self._requests_to_repeat and trainer.enable_validation:
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
        self._requests_to_repeat = {}
        val_loop._last_val_dl_reload_epoch = saved["validation_reloaded"]

    def restore(self, saved: dict[str, Any]) -> None:
        for stage, feed in self.feeds.items():
            feed.restore_keys(saved["keys"][stage])
        self.feeds[TRAIN].restore(saved["position"])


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
