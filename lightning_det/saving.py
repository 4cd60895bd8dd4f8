"""Builds this package's entry when a checkpoint is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_det import snapshot
from lightning_det.callback_models import digests_of_callback_models
from lightning_det.internals import position as at
from lightning_det.internals.callbacks import capture_batch_sizes, capture_checkpointers
from lightning_det.ledger.record import VALIDATION
from lightning_det.ledger.recorder import Sample
from lightning_det.ledger.seal import seal_of
from lightning_det.ledger.tensors import Named
from lightning_det.replication import is_sharded, saved_once
from lightning_det.resume.entry import FORMATS
from lightning_det.resume.extra_tensors import Extra, by_place
from lightning_det.resume.generators import preserved
from lightning_det.resume.plain import for_storing
from lightning_det.snapshot import Snapshot

if TYPE_CHECKING:
    from lightning_det.run import Run

# When a run stops, weights up to this size are copied, in case the closing hooks change them.
_LARGEST_COPY_BYTES = 256 * 2**20
_SAVING_HOOKS = (at.BATCH_END, at.VALIDATION_END, at.EPOCH_END, at.TRAIN_END, "on_exception")

State = dict[str, Named]


@dataclass
class _Bookmark:
    """A moment that a checkpoint saved later will resume from."""

    snapshot: Snapshot
    state: Sample
    copies: Extra


class Saving:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self._at_start = Sample()
        self._before_validation: _Bookmark | None = None
        self._before_stop: _Bookmark | None = None
        self._after_fit: _Bookmark | None = None

    def note_start(self) -> None:
        self._at_start = self._run.recorder.state()

    def note_validation(self) -> None:
        self._before_validation = self._bookmark(0)

    def note_stop(self) -> None:
        """A run that is extended later must go on from here, as if the hooks that close it had not run."""
        self._before_stop = self._before_stop or self._bookmark(_LARGEST_COPY_BYTES)

    def note_end(self) -> None:
        run = self._run
        self._before_validation = None
        self._after_fit = _Bookmark(snapshot.take(run, at.Point(at.TRAIN_END)), run.recorder.state(), {})

    def _bookmark(self, room: int) -> _Bookmark:
        run = self._run
        places: list[tuple[str, str]] = []
        live = run.extra_tensors.live() if room else {}
        for kind in ("buffer", "param"):
            sizes = {place: item.numel() * item.element_size() for place, item in live.items() if place[0] == kind}
            if (room := room - sum(sizes.values())) >= 0:
                places += sizes
        copies = run.extra_tensors.copy(places, waiting=False)
        return _Bookmark(snapshot.take_for_rewind(run), run.recorder.state(), copies)

    @property
    def _cut_off(self) -> bool:
        """After an exception, the other ranks may be anywhere, and asking them could hang."""
        return self._trainer.interrupted and not self._run.preemption.stopped_all_ranks

    @contextmanager
    def around_save(self, *, weights_only: bool) -> Iterator[bool]:
        """Yields whether the checkpoint may be written. Saving draws nothing from the run's generators."""
        run = self._run
        if run.ledger.verdict.raised:
            yield False
            return
        if not weights_only:
            run.steps.end_before_saving()
        elif not self._cut_off:
            run.ledger.agree()
        with preserved(run.streams.globals.values()):
            yield True

    def entry(self) -> dict[str, Any]:
        run, ranks = self._run, self._run.ranks
        if unused := run.resuming.unused_entry():
            return unused
        state = run.recorder.state().digests()
        point = at.Point(at.TRAIN_END) if self._after_fit else run.position.now()
        batch = run.position.batches - (point.phase == at.BATCH_START and run.position.batch_begun)
        edited = self._after_fit is not None and self._after_fit.state.digests() != state
        if not self._cut_off:
            if not self._after_fit:
                run.ledger.note_parameters(run.steps.when(batch - 1, VALIDATION), state.get("param", ((), [])))
            run.ledger.agree()
        tensors = run.extra_tensors.copy(self._extra_places(state))
        own = {
            "seed": run.seeds.own,
            "environment": run.environment(),
            "callback_models": digests_of_callback_models(self._trainer),
            "part": run.ledger.part_from(batch),
            "now": self._now(point, state, tensors),
            "extended": self._before_stop and self._rewound(self._before_stop, state, tensors, edited=edited),
        }
        segment, recorded = run.ledger.segment, run.ledger.is_open and not edited
        return {
            "formats": dict(FORMATS),
            "writer": run.identity,
            "seed": run.seeds.shared,
            "world_size": ranks.size,
            "batch_sizes": capture_batch_sizes(self._trainer),
            "inexact": self._flaw(point),
            "ledger": {"run": segment.run, "segment": segment.name, "batch": batch} if recorded else None,
            "ranks": self._of_all_ranks(for_storing(own)),
        }

    def _flaw(self, point: at.Point) -> str | None:
        if self._cut_off:
            return "it was saved inside a half-done step, after an exception"
        if self._run.resuming.is_ahead:
            return "it was saved while an earlier checkpoint was still being restored"
        return point.flaw or self._run.loading.flaw

    def _of_all_ranks(self, own: dict[str, Any]) -> list[dict[str, Any] | None]:
        ranks = self._run.ranks
        if self._cut_off:
            return [own if rank == ranks.rank else None for rank in range(ranks.size)]
        large = any(part["tensors"] or part["gradients"]["pending"] for part in (own["now"], own["extended"]) if part)
        return ranks.collect(own) if any(ranks.exchange(large)) else list(ranks.exchange(own))

    def _now(self, point: at.Point, state: State, tensors: Extra) -> Snapshot:
        run, before = self._run, self._before_validation
        if self._after_fit:
            taken = self._after_fit.snapshot
        elif point.phase == at.VALIDATION and before:
            return self._rewound(before, state, tensors)
        elif point.phase in at.ENDING_VALIDATION and before:
            taken = snapshot.take_at_validation_end(run, point, before.snapshot)
        else:
            taken = snapshot.take(run, point)
        return self._completed(taken, state, tensors)

    def _rewound(self, bookmark: _Bookmark, state: State, tensors: Extra, *, edited: bool = False) -> Snapshot:
        """What hooks have changed since the bookmark is put back. What the user changed after `fit` stays."""
        if edited:
            return self._completed(bookmark.snapshot | {"rewind": {}}, state, tensors)
        earlier, now = bookmark.state.digests(), by_place(state)
        changed = [
            place for place, digest in by_place(earlier).items() if now.get(place) != digest and place[0] != "lr"
        ]
        undone = {place: bookmark.copies[place] for place in changed if place in bookmark.copies}
        if lost := [name for kind, name in changed if (kind, name) not in undone]:
            flaw = f"a hook had changed {lost[0]} between the last step and the save"
            return self._completed(bookmark.snapshot | {"rewind": {}, "inexact": flaw}, state, tensors)
        return self._completed(bookmark.snapshot, earlier, tensors | undone)

    def _completed(self, taken: Snapshot, state: State, tensors: Extra) -> Snapshot:
        running = self._run.hooks.current(*_SAVING_HOOKS)
        checkpointers = capture_checkpointers(self._trainer, running and running[1])
        return taken | {"seal": seal_of(state), "tensors": tensors, "checkpointers": checkpointers}

    def _extra_places(self, state: State) -> list[tuple[str, str]]:
        run, digests = self._run, by_place(state)
        at_start = by_place(self._at_start.digests())
        places = run.extra_tensors.non_persistent({place for place in digests if digests[place] == at_start.get(place)})
        if self._cut_off or run.ranks.size == 1:
            return places
        sharded = is_sharded(self._trainer)
        compared = {place: digests[place] for place in digests if place[0] in saved_once(self._trainer)}
        everyones = run.ranks.exchange(compared)
        # Lightning saves rank 0's values, but a sharded checkpoint takes those of any rank.
        others = everyones if sharded else everyones[:1]
        return places + [place for place in compared if any(other.get(place) != compared[place] for other in others)]
