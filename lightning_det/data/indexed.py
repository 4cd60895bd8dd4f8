"""Map-style loading: an order from one key, each batch from another, and a resume that only skips indices."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, TypedDict

import torch
from torch.utils.data import DataLoader

from lightning_det.data.batch_digests import BatchDigest
from lightning_det.data.batch_loader import BatchLoader
from lightning_det.data.confirmation import Confirmation
from lightning_det.data.keyed_batches import KeyedBatches, Task
from lightning_det.data.keying import PassKeys
from lightning_det.data.loader import TRAIN, Cursor, ResumableLoader, Surroundings
from lightning_det.data.object_state import ObjectState, Values
from lightning_det.data.samplers import IndexBatches, Samplers
from lightning_det.hashing import fingerprint
from lightning_det.objects.baseline import Baseline
from lightning_det.objects.keys import derive
from lightning_det.objects.plain import NotPlainError, pack, unpack
from lightning_det.objects.rngs import Rngs, digest, global_rngs
from lightning_det.objects.saving import plain_without_text
from lightning_det.objects.search import RngSearch, find_rngs, walk

_LARGEST_INDICES_BYTES = 2**16
_READS_THE_MODEL = "the data reads the model, so its batches cannot be compared with those before the checkpoint"


class IndexedRecord(TypedDict, total=False):
    """A cursor's record of a map-style pass. The keys are part of the checkpoint's format."""

    keys: dict[str, int]  # of the user's generators in the loader
    passes: dict[str, int]  # how many each of those has served since it was seeded
    size: list[Any]
    # The first batch of the pass in this process, by which a resume knows the data again.
    number: int
    indices: Any
    digest: Any  # a `BatchDigest` until it is stored
    data_has_changed: bool  # so that batch may be another by now
    # The samplers at the save. They run ahead of the loop.
    asked_for: int
    at_save: Values


class IndexedLoader(ResumableLoader):
    """A cursor has the samplers' `Values` at the pass's start, and an `IndexedRecord`."""

    def __init__(self, loader: DataLoader, number: int, surroundings: Surroundings) -> None:
        super().__init__(loader, number, surroundings)
        self._copy_loader()
        self._search = RngSearch()
        self._index_batches: IndexBatches | None = None
        self._to_fast_forward: Cursor | None = None
        self._as_workers_have_it: Baseline | None = None
        self._samplers = Samplers(loader._index_sampler, loader.dataset, surroundings)
        self._latest = self.cursor
        self._resumed: Cursor | None = None
        self._is_resuming = False

    def _copy_loader(self) -> None:
        self._options = self._users_options()
        self._dataset = KeyedBatches(self.loader)
        self._batch_loader = BatchLoader(self.loader, self._dataset)
        data = self._dataset.roots() | {"worker_init_fn": self.loader.worker_init_fn}
        self._data = ObjectState(data, [self.surroundings.model], self.surroundings.run)

    def _users_options(self) -> list[Any]:
        return [value for name, value in vars(self.loader).items() if not name.startswith("_")]

    def _roots(self) -> dict[str, Any]:
        return {"generator": self.loader.generator, **self._dataset.roots(), "sampler": self._samplers.outermost}

    def rngs(self) -> Rngs:
        return {f"{self.name}.{name}": rng for name, rng in self._search.rngs(self._roots()).items()}

    def used_up_by_a_pass(self) -> Rngs:
        """The generators that a pass would advance without this package. Workers only advance their copies."""
        if not self.loader.num_workers:
            return self.rngs()
        return find_rngs(
            {"generator": self.loader.generator, "sampler": self._samplers.outermost}, [self.loader.dataset]
        )

    def cursor_after(self, epoch: int, batches: int) -> Cursor:
        length = len(self._samplers) or batches + 1
        turn = max(batches - 1, 0) // length
        return Cursor(epoch, turn, batches - turn * length)

    def __len__(self) -> int:
        return len(self.loader) if self._samplers.are_torchs else super().__len__()

    def parts(self) -> list[Any]:
        return list(self._samplers.within.values())

    def stored(self, cursor: Cursor) -> tuple[Any, ...]:
        record = self._stored_record(cursor)
        if self._index_batches and cursor.record is self._latest.record:
            record |= {"asked_for": self._index_batches.asked_for, "at_save": self._samplers.values()}
        return (*cursor[:-1], record)

    def _stored_record(self, cursor: Cursor) -> IndexedRecord:
        record: IndexedRecord = cursor.record.copy() if cursor.record else {}
        if isinstance(record.get("digest"), BatchDigest):
            record["digest"] = record["digest"].result()
        if "indices" in record and self._data.compare().changes:
            record["data_has_changed"] = True
        return record

    def state_between_passes(self) -> dict[str, Any]:
        epoch, turn, offset, at_start, _ = self._latest
        # The last pass serves only to compare the data, which is not worth much room in a checkpoint.
        last = (epoch, turn, offset, _if_small(at_start), self._stored_record(self._latest))
        return {"drift": self._samplers.values(), "last": last}

    def resume_at(self, cursor: Cursor) -> None:
        self.cursor = self._latest = self._resumed = cursor
        self._is_resuming = cursor.turn >= 0
        if self._is_resuming:
            self._to_fast_forward = cursor
        else:
            self._samplers.restore(cursor.at_start)

    def resume_after(self, left: dict[str, Any]) -> None:
        self._latest = self._resumed = Cursor(*left.get("last", self.cursor))
        self._samplers.restore(left.get("drift"))

    def rewind(self, epoch: int) -> None:
        self.cursor = Cursor(epoch)
        self._is_resuming = False

    def _restart_outdated_workers(self) -> None:
        """Persistent workers hold a copy of the data. If that has changed, they start anew, as a resume's do."""
        if self._as_workers_have_it is None or self._data.compare(self._as_workers_have_it).changes:
            self.close()
            self._as_workers_have_it = self._data.new_baseline()

    def search_rngs_again(self) -> None:
        self._dataset.search_rngs_again()

    def close(self) -> None:
        self._batch_loader.stop_workers()

    def __iter__(self) -> Iterator[Any]:
        if list(map(id, self._options)) != list(map(id, self._users_options())):  # such as another `collate_fn`
            self.close()
            self._copy_loader()
        if self.loader.persistent_workers:
            self._restart_outdated_workers()
        if not self._is_resuming:
            self._to_fast_forward = None
            self.cursor = Cursor(self.cursor.epoch, self.cursor.turn + 1, 0, self._samplers.values())
        self._is_resuming = False
        earlier = self.cursor.record or {}
        record = dict(earlier) if earlier.get("keys") else earlier | self._private_keys()
        self.cursor = self._latest = self.cursor._replace(record=record)
        return self._batches(self.cursor)

    def _private_keys(self) -> IndexedRecord:
        known = self.surroundings.rng_keys
        followed = known.follow(self.rngs()) if known.keys else {}
        short = {name: name.removeprefix(f"{self.name}.") for name in followed}
        return {
            "keys": {short[name]: key for name, key in followed.items()},
            "passes": {short[name]: known.passes[name] for name in followed if name in known.passes},
        }

    def _seeded_by_hooks(self) -> dict[str, int]:
        """The digests of the global generators that have changed since the validation began."""
        at_start = self.surroundings.at_validation_start
        live = global_rngs(self.surroundings.seeds().device)
        digests = {name: digest(live[name]) for name in at_start}
        return {name: state for name, state in digests.items() if state != at_start[name]}

    def _keys(self, cursor: Cursor) -> PassKeys:
        stage = self.surroundings.stage
        seeds = self.surroundings.seeds()
        private = cursor.record["keys"]
        # PyTorch seeds workers from `generator=`, so loaders that are paired by it share their workers' draws.
        order = batches = derive(stage, private.get("generator", self.number))
        if seeds.rules.shared_rng_gives_separate_orders and "generator" in private:
            known = self.surroundings.rng_keys.keys
            is_second = private["generator"] in (
                known.get(f"{stage}[{other}].generator") for other in range(self.number)
            )
            order = derive(stage, self.number) if is_second or f"{self.name}.generator" in seeds.apart else order
            batches = order if is_second and not self.loader.num_workers else batches
            if stage != TRAIN and not self._samplers.are_torchs:  # ranks may slice one order, with unequal generators
                order = derive(stage, self.number)
        moment = derive(stage, cursor.epoch, cursor.turn)
        passes = cursor.record.get("passes", {})
        moments = {name: derive(stage, count - 1, cursor.turn) for name, count in passes.items()}
        seeded = self._seeded_by_hooks()
        has_own_worker_seed = bool(self.loader.num_workers) and "generator" in private
        return PassKeys(seeds, self.number, order, batches, moment, private, moments, seeded, has_own_worker_seed)

    def _batches(self, start: Cursor) -> Iterator[Any]:
        record: IndexedRecord = start.record
        if self.surroundings.stage != TRAIN:  # the hooks that start a validation have run by now, and may have seeded
            record |= self._private_keys()
        keys = self._keys(start)
        for offset, batch in enumerate(self._batch_loader.start(self._tasks(keys, start), keys), start.offset + 1):
            if "digest" not in record and self.surroundings.stage == TRAIN:
                record["digest"] = BatchDigest(batch, self.surroundings.is_ignored)
            self.cursor = self._latest = Cursor(start.epoch, start.turn, offset, start.at_start, record)
            yield batch

    def _tasks(self, keys: PassKeys, start: Cursor) -> Iterator[Task]:
        number = start.offset
        resumed = self._to_fast_forward
        self._to_fast_forward = None
        asked_for = start.record.pop("asked_for", 0)
        at_save = start.record.pop("at_save", None)
        with self._samplers.fast_forwarding(resumed.at_start, at_save) if resumed else nullcontext():
            batches = self._index_batches = self._samplers.batches(keys, self._search.rngs(self._roots()))
            drawn = self._first_drawn(batches, start)
            # The writer's samplers had run ahead of its loop. Going as far brings these to the same state.
            drawn += batches.take(max(asked_for - batches.asked_for, 0))
        while drawn:
            for indices in drawn:
                for observer in self.surroundings.observers:
                    observer.on_indices(self, start, number, indices)
                yield keys, number, indices
                number += 1
            drawn = batches.take_next(number)

    def _first_drawn(self, batches: IndexBatches, start: Cursor) -> list[Any]:
        number = start.offset
        record: IndexedRecord = start.record
        drawn = batches.take(1) if number else batches.take_next(0)
        if number > record.get("number", 0) and not self._continues_by_itself(start, drawn):
            batches.skip(number - record.get("number", 0) - 1)
            return batches.take_next(number)
        record |= {"number": number, "indices": _packed(drawn), "size": record.get("size") or self.size()}
        record.pop("digest", None)
        record.pop("data_has_changed", None)
        return drawn

    def _continues_by_itself(self, cursor: Cursor, drawn: list[Any]) -> bool:
        """Whether the sampler has found its own position, as from a count of consumed samples. Torch's never do."""
        record = cursor.record
        return self.has_only_the_rest(cursor) or not (self._samplers.are_torchs or _begins_alike(record, drawn))

    def confirm(self, *, thorough: bool) -> Confirmation:
        cursor = self._resumed
        self._resumed = None
        record = cursor.record if cursor else None
        if not (thorough and cursor and record and record.get("indices") and "digest" in record):
            return Confirmation()
        if record.get("data_has_changed"):
            return Confirmation()
        if self.has_only_the_rest(cursor) and not self._is_cut_short(cursor):
            return Confirmation()
        in_order = self._has_its_order(cursor) if self._samplers.can_be_tried and cursor.at_start is not None else None
        if in_order is not False and self._gives_its_first_batch(cursor):
            compared = "the order and the first batch" if in_order else "the first batch"
            return Confirmation(f"{compared} of the pass over {self.name}")
        reads_model = any(value is self.surroundings.model for _, value, _ in walk(self._roots()))
        return Confirmation(None, (self.name,), _READS_THE_MODEL if reads_model else None)

    def _is_cut_short(self, cursor: Cursor) -> bool:
        """Whether a loader that has become shorter lacks the end of its pass, and not the start."""
        with self._samplers.on_trial():
            batches = self._samplers.batches(self._keys(cursor), self._search.rngs(self._roots()))
            begins_alike = self._samplers.can_be_tried and _begins_alike(cursor.record, batches.take(1))
        return begins_alike and self._gives_its_first_batch(cursor)

    def _has_its_order(self, cursor: Cursor) -> bool | None:
        """Whether the pass begins with the stored indices. None if the sampler seems to have found its own position."""
        samplers = self._samplers
        record = cursor.record
        with samplers.on_trial():
            samplers.restore(cursor.at_start)
            batches = samplers.batches(self._keys(cursor), self._search.rngs(self._roots()))
            drawn = batches.take(1)
            length = record["size"][0]
            if _begins_alike(record, drawn):
                return len(samplers) in (length, length - record["number"])
            if samplers.are_torchs or not length:
                return False
            left = length - cursor.offset
            given = len(drawn) + batches.skip(length)
            # At a pass's end, such a sampler gives either nothing or the whole next pass.
            return None if given in (left, left or length) else False

    def _gives_its_first_batch(self, cursor: Cursor) -> bool:
        keys = self._keys(cursor)
        record = cursor.record
        task = keys, record["number"], unpack(record["indices"], torch.device("cpu"))[0]
        try:
            [batch] = self._batch_loader.start(iter([task]), keys)
        except LookupError:  # the dataset has shrunk
            return False
        finally:
            self.close()
        return BatchDigest(batch, self.surroundings.is_ignored).result() == record["digest"]


def _if_small(values: Values | None) -> Values | None:
    with suppress(NotPlainError):
        pack(values, _LARGEST_INDICES_BYTES)
        return values
    return None


def _packed(drawn: list[Any]) -> Any:
    """The first batch's indices as plain data. None if they are text or objects, as lhotse's are."""
    with suppress(NotPlainError):
        return plain_without_text(drawn[:1], _LARGEST_INDICES_BYTES)
    return None


def _begins_alike(record: IndexedRecord, drawn: list[Any]) -> bool:
    if not record.get("indices"):
        return True
    return fingerprint(unpack(record["indices"], torch.device("cpu"))) == fingerprint(drawn[:1])
