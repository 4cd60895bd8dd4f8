"""Takes a run from a loaded checkpoint to the moment it was saved at, and checks that it got there."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_det import snapshot
from lightning_det.callback_models import digests_of_callback_models
from lightning_det.internals import position as at
from lightning_det.internals.callbacks import keep_tuned_values
from lightning_det.ledger.environment import changes
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.seal import broken_by
from lightning_det.resume.entry import entry_in, place_of, rank_in, segment_of
from lightning_det.resume.extra_tensors import undo_optimizer_casts
from lightning_det.snapshot import Snapshot

if TYPE_CHECKING:
    from lightning_det.run import Run

_FOREIGN = (
    "was saved without lightning_det, so it has no generators or data position and this resume is not exact. "
    "Resumes from later checkpoints will be"
)


class Resuming:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self.is_foreign = False
        self._entry: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._stored_optimizers: list[Any] = []
        self._path: Any = None
        self.snapshot: Snapshot = {}
        self._until_training = ExitStack()

    @property
    def is_ahead(self) -> bool:
        """Whether an entry has been loaded, and is not yet restored."""
        return bool(self._entry)

    def unused_entry(self) -> dict[str, Any] | None:
        """A save from `on_train_start` comes before the restore, so it stands where the loaded checkpoint did."""
        return self._entry if self._entry and self._run.position.phase == at.TRAIN_START else None

    @property
    def _world_changed(self) -> bool:
        return self._entry["world_size"] != self._run.ranks.size

    def load(self, checkpoint: dict[str, Any]) -> None:
        run, self._path = self._run, self._trainer.ckpt_path
        entry = entry_in(checkpoint, self._path)
        if entry and entry["writer"] == run.identity:  # the Tuner goes back to its own checkpoint
            return
        if not entry:
            self.is_foreign = True
            return
        self._entry, self._stored_optimizers = entry, checkpoint.get("optimizer_states", [])
        own = None if self._world_changed else rank_in(entry, run.ranks.rank)
        self._own = own or _stand_in(next(filter(None, entry["ranks"])))
        seeds = replace(run.seeds, shared=entry["seed"], own=own["seed"] if own else run.seed_for_new_rank(entry))
        run.loading.expect(self._own["now"]["data"], seed_changed=seeds != run.seeds)
        run.seeds = seeds
        self._until_training.enter_context(keep_tuned_values(self._trainer, run.hooks, entry["batch_sizes"]))

    def choose_snapshot(self) -> None:
        """A run that was stopped and now has steps left goes on from before its closing hooks."""
        self._until_training.close()
        position, should_stop = self._run.position, self._trainer.should_stop
        for self.snapshot in filter(None, (self._own["extended"], self._own["now"])):  # noqa: B020
            self._trainer.should_stop = should_stop
            position.load(self.snapshot["position"])
            if position.has_steps_left():
                break

    def begin_foreign(self) -> None:
        self._run.ledger.start_replay(None, {}, f"the checkpoint {self._path} {_FOREIGN}")
        self._run.ledger.agree()

    def restore(self) -> None:
        run, entry, saved = self._run, self._entry, self.snapshot
        if self._world_changed and "pulled" in saved["data"]["position"]:
            pulled = run.position.rescale_epoch(entry["world_size"] / run.ranks.size)
            saved = saved | {"data": saved["data"] | {"position": {"pulled": pulled, "cursors": []}}}
        elif self._world_changed and saved["position"]["phase"] in at.AMONG_BATCHES:
            run.position.rescale_epoch(1)
        if self._own["environment"]["precision"] == self._trainer.precision:
            undo_optimizer_casts(self._trainer.optimizers, self._stored_optimizers)
        other_models = self._other_callback_models()
        snapshot.give_back(run, saved)
        had_own_streams = self._own["environment"]["per_rank_streams"] and not self._own.get("stand_in")
        if not had_own_streams:
            run.split_streams()
        self._start_verifying(saved, other_models)
        self._entry, self._own, self._stored_optimizers = {}, {}, []
        self.snapshot = {key: saved.get(key) for key in ("generators", "validation_logging")}
        run.ledger.agree()

    def _other_callback_models(self) -> tuple[str, ...]:
        """A callback may come or go between the runs."""
        saved, live = self._own["callback_models"], digests_of_callback_models(self._trainer)
        return tuple(name for name, digest in live.items() if saved.get(name, digest) != digest)

    def _start_verifying(self, saved: Snapshot, other_models: tuple[str, ...]) -> None:
        run, entry, ledger, rank = self._run, self._entry, self._run.ledger, self._run.ranks.rank
        environment = run.environment()
        found = run.ranks.exchange((changes(self._own["environment"], environment), saved.get("inexact")))
        ledger.verdict.environment_changes = list(dict.fromkeys(change for each, _ in found for change in each))
        flaw = entry["inexact"] or next(filter(None, (flaw for _, flaw in found)), None)
        place, unverifiable = place_of(entry, rank), None
        if flaw:
            unverifiable = f"the checkpoint {self._path} is not exact: {flaw}. This run may differ from a whole one"
        elif differing := self._restore_differences(saved) | ({"callback": other_models} if other_models else {}):
            when = run.steps.when(run.position.batches)._replace(batch_idx=run.position.batch_idx + 1)
            ledger.add_finding(finding := Finding("restore", when, (rank,), differing, checkpoint=str(self._path)))
            place = None if finding.changes_training else place
        elif entry["ledger"] and not place:
            unverifiable = f"the run that saved {self._path} could not write its ledger, so no step can be compared"
        ledger.start_replay(place, environment, unverifiable, self._path)
        ledger.open(run.position.batches, run.seeds.shared, environment, None if flaw else segment_of(entry))

    def _restore_differences(self, saved: Snapshot) -> dict[str, tuple[str, ...]]:
        if self._world_changed:
            return {"environment": ("world size",)}
        if self._own.get("stand_in"):
            return {"state": (f"rank {self._run.ranks.rank}",)}
        return broken_by(saved["seal"], self._run.recorder.state().digests())


def _stand_in(other: dict[str, Any]) -> dict[str, Any]:
    """For a rank that has no state of its own: another's, without the tensors that may be shards or not its own."""

    def shareable(saved: Snapshot) -> Snapshot:
        buffers = {place: tensor for place, tensor in saved["tensors"].items() if place[0] == "buffer"}
        return saved | {"tensors": buffers, "gradients": saved["gradients"] | {"pending": {}}}

    return other | {"stand_in": True, **{key: other[key] and shareable(other[key]) for key in ("now", "extended")}}
