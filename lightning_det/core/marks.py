"""Marks: snapshots taken ahead of a save, for a checkpoint whose resume has to begin before the save."""

from contextlib import suppress
from dataclasses import dataclass

from lightning_det.core.components import Components, part_of
from lightning_det.core.entry import Snapshot
from lightning_det.ledger.recorder import Recorder, Sample
from lightning_det.ledger.state_digests import digests_to_store
from lightning_det.ledger.tensors import State
from lightning_det.state.extra_tensors import Extra, ExtraTensors, by_place
from lightning_det.state.stateful import Point

# When a run stops, weights up to this size are copied, in case the closing hooks change them.
_LARGEST_COPY_BYTES = 256 * 2**20
# A mark restores these kinds of tensor from its copies. The components restore the other kinds.
_TENSOR_KINDS = ("param", "buffer", "optimizer")


@dataclass
class _Mark:
    snapshot: Snapshot
    state: Sample
    copies: Extra


class Marks:
    def __init__(self, components: Components, recorder: Recorder, extra_tensors: ExtraTensors) -> None:
        self._components = components
        self._recorder = recorder
        self._extra_tensors = extra_tensors
        self._named: dict[str, _Mark] = {}
        self._stop: _Mark | None = None
        self._end: _Mark | None = None
        self._before_closing = Snapshot()

    @property
    def run_has_ended(self) -> bool:
        return self._end is not None

    @property
    def is_stopping(self) -> bool:
        """Whether the loop does what it does only because the run ends here."""
        return self._stop is not None

    def mark(self, name: str, point: Point) -> None:
        """A later save may name it in `Point.mark`."""
        self._named[name] = self._take(point, 0)

    def mark_stop(self, point: Point) -> None:
        """A run that is extended later must go on from here, as if the hooks that close it had not run."""
        self._stop = self._stop or self._take(point, _LARGEST_COPY_BYTES)

    def forget_stop(self) -> None:
        """A hook may take back its request to stop."""
        self._stop = None

    def mark_end(self, point: Point) -> None:
        """A save after the run's end resumes from here, whatever the script has drawn since."""
        self._named = {}
        self._end = self._take(point, 0)

    def keep_rngs(self) -> None:
        """Closing a run moves the rngs on, and a script that has caught a stop may save afterwards."""
        if not self._end:
            with suppress(RuntimeError):  # the device may be broken
                self._before_closing = self._components.take(Point(), ["generators"])

    def _take(self, point: Point, bytes_of_copies: int) -> _Mark:
        snapshot = self._components.take(point)
        return _Mark(snapshot, self._recorder.state(), self._extra_tensors.copy_within(bytes_of_copies))

    def was_edited(self, state: State) -> bool:
        """Whether the user has changed the weights since the run ended."""
        return self._end is not None and self._end.state.digests() != state

    def now(self, point: Point, state: State, tensors: Extra) -> Snapshot:
        """What a resume from `point` begins with. `state` and `tensors` are as at the save."""
        if self._end:
            return self._completed(self._end.snapshot | self._editable(point), point, state, tensors)
        mark = self._named.get(point.mark) if point.mark else None
        if mark and point.from_mark is None:
            return self._back_at(mark, point, state, tensors)
        taken = self._components.take(point) | self._before_closing
        if mark and point.from_mark:
            taken |= part_of(mark.snapshot, point.from_mark)
        return self._completed(taken, point, state, tensors)

    def extended(self, point: Point, state: State, tensors: Extra) -> Snapshot | None:
        """What a stopped run begins with when it is given more steps. What the user changed after its end stays."""
        if not self._stop:
            return None
        if self.was_edited(state):
            edited = self._stop.snapshot | Snapshot(rewind={}) | self._editable(point)
            return self._completed(edited, point, state, tensors)
        return self._back_at(self._stop, point, state, tensors)

    def _editable(self, point: Point) -> Snapshot:
        """Like the weights, the tracked values stay as the user left them after the run's end."""
        return self._components.take(point, ["tracked"])

    def _back_at(self, mark: _Mark, point: Point, state: State, tensors: Extra) -> Snapshot:
        """The mark's snapshot, with copies of the tensors that hooks have changed since."""
        state_at_mark = mark.state.digests()
        before = by_place({kind: named for kind, named in state_at_mark.items() if kind in _TENSOR_KINDS})
        now = by_place(state)
        changed = [place for place, digest in before.items() if now.get(place) != digest]
        lost = [name for kind, name in changed if (kind, name) not in mark.copies]
        if lost:
            flaw = f"a hook had changed {lost[0]} between the last step and the save"
            return self._completed(mark.snapshot | Snapshot(rewind={}, inexact=flaw), point, state, tensors)
        copies = {place: mark.copies[place] for place in changed}
        return self._completed(mark.snapshot, point, state_at_mark, tensors | copies)

    def _completed(self, taken: Snapshot, point: Point, state: State, tensors: Extra) -> Snapshot:
        present = self._components.take(point, self._components.never_from_a_mark)
        return taken | present | Snapshot(digests=digests_to_store(state), tensors=tensors)
