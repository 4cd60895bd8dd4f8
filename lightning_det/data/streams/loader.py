"""Iterates a stream pass by pass for the loop, and stores its position."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

from lightning_det.data.confirmation import Confirmation
from lightning_det.data.loader import Cursor, ResumableLoader, Surroundings
from lightning_det.data.streams.reading import END, PassReader
from lightning_det.data.streams.resuming import Outcome, resume_between_passes, resume_inside_pass
from lightning_det.data.streams.stored import BetweenPasses, EarlierPass, StoredCursor
from lightning_det.data.streams.stream import Stream
from lightning_det.objects.keys import derive
from lightning_det.objects.rngs import Rngs


class StreamLoader(ResumableLoader):
    """While a pass runs, the cursor's record is its `PassReader`. Only `stored` turns that into a `PassRecord`."""

    def __init__(self, loader: Any, number: int, surroundings: Surroundings) -> None:
        super().__init__(loader, number, surroundings)
        self._stream = Stream(loader, self.name, surroundings)
        self._latest: Cursor | None = None  # unlike `cursor`, it outlasts the epoch
        self._ahead: list[Any] = []  # batches that are read and not yet handed out
        self._size: list[Any] = []
        # An iterator that continues from pass to pass reaches its position only through all the earlier passes.
        self._earlier: list[EarlierPass] = []
        self._left_in_globals: dict[str, int] | None = None  # None while the latest pass's reader has them
        # One of these two holds the checkpoint's position until `confirm` goes there.
        self._inside_pass: Cursor | None = None
        self._between_passes: BetweenPasses | None = None
        self._is_resuming = False

    def rngs(self) -> Rngs:
        return {f"{self.name}.{name}": rng for name, rng in self._stream.state.rngs().items()}

    def parts(self) -> list[Any]:
        return self._stream.parts()

    def __iter__(self) -> Iterator[Any]:
        if not self._is_resuming:
            self.cursor = Cursor(self.cursor.epoch, self.cursor.turn + 1)
        is_resuming = self._is_resuming
        self._is_resuming = False
        return self._batches(is_resuming=is_resuming)

    def _batches(self, *, is_resuming: bool) -> Iterator[Any]:
        if not is_resuming:
            self._begin_pass()
        epoch, turn, offset, _, reader = self.cursor
        while (batch := self._ahead.pop(0) if self._ahead else reader.pull()) is not END:
            offset += 1
            self.cursor = self._latest = Cursor(epoch, turn, offset, None, reader)
            yield batch

    def _begin_pass(self) -> None:
        stream = self._stream
        self._end_pass()
        self._left_in_globals = None
        held_before = stream.hidden_iterators()
        previous = None
        if self._latest and (held_before or stream.is_an_iterator):
            previous = self._as_earlier_pass(self._latest.record)
        stream_keys = self.surroundings.stream_keys
        keys = {name: derive("stream", key, self.number, self.cursor.turn) for name, key in stream_keys.items()}
        reader = PassReader(stream, keys)
        self._ahead = [reader.pull()]
        self._size = self.size()
        # An iterator that the stream still holds after the first batch was not made anew for this pass.
        held = stream.state.iterators() if held_before else {}
        continues = stream.is_an_iterator or any(held.get(place) is each for place, each in held_before.items())
        # The pass may also have been left just where the loader within had to start again.
        continues |= bool(previous and not previous["is_exhausted"] and stream.cycling.latest_pass())
        self._earlier = [*self._earlier, previous] if previous and continues else []
        self.cursor = self._latest = self.cursor._replace(record=reader)

    def _as_earlier_pass(self, reader: PassReader) -> EarlierPass:
        earlier = EarlierPass(keys=reader.keys, pulled=reader.pulled, is_exhausted=reader.is_exhausted)
        if not self._earlier:
            earlier["drift"] = reader.at_start
            earlier["workers"] = reader.workers_at_start()
        return earlier

    def _end_pass(self) -> None:
        if self._latest:
            self._latest.record.close()

    def rewind(self, epoch: int) -> None:
        self._end_pass()
        self.cursor = Cursor(epoch)
        self._is_resuming = False

    def close(self) -> None:
        self._end_pass()
        self._stream.stop_workers()

    def take_global_rng_digests(self) -> dict[str, int]:
        self._end_pass()
        left = self._peek_left_in_globals()
        self._left_in_globals = {}
        return left

    def _peek_left_in_globals(self) -> dict[str, int]:
        if self._left_in_globals is None and self._latest:
            return self._latest.record.global_rngs_at_end
        return self._left_in_globals or {}

    def stored(self, cursor: Cursor) -> tuple[Any, ...]:
        reader = cursor.record
        if reader is None:  # the pass has not begun
            return (cursor.epoch, cursor.turn - 1, 0, None, {"before": self._state_between_passes()})
        record = reader.record(cursor.offset, self._size, self._earlier)
        return tuple(StoredCursor(cursor.epoch, cursor.turn, cursor.offset, reader.at_start, record))

    def state_between_passes(self) -> dict[str, Any]:
        if self._stream.is_training:
            self._end_pass()
        return dict(self._state_between_passes())

    def _state_between_passes(self) -> BetweenPasses:
        if self._between_passes:
            return self._between_passes
        stream = self._stream
        last = self._latest
        workers: list[Any] = [each.at_end() if each.persist else {} for each in stream.workers]
        values = stream.state.state_dict()
        hides_position = stream.is_an_iterator or stream.hidden_iterators()
        return BetweenPasses(
            carried=values,
            workers=workers,
            globals=self._peek_left_in_globals(),
            is_whole=values["is_whole"] and None not in workers and not hides_position,
            last=self.stored(last._replace(offset=last.record.pulled)) if last else None,
        )

    def resume_at(self, cursor: Cursor) -> None:
        if "before" in (cursor.record or {}):
            self.resume_after(cursor.record["before"])
            self.cursor = Cursor(cursor.epoch, cursor.turn)
        else:
            self._inside_pass = cursor

    def resume_after(self, left: dict[str, Any]) -> None:
        """What a map-style loader has left in this place is of no use to a stream."""
        self._between_passes = cast(BetweenPasses, left) if "carried" in left else None
        self._left_in_globals = left.get("globals", {})

    def confirm(self, *, thorough: bool) -> Confirmation:
        between = self._between_passes
        inside = self._inside_pass
        self._between_passes = None
        self._inside_pass = None
        if between:
            outcome, confirmation = resume_between_passes(self._stream, between, thorough=thorough)
            if outcome and between["last"]:
                self._adopt(StoredCursor(*between["last"]), outcome)
            return confirmation
        if inside is None:
            return Confirmation()
        if "digests" in (inside.record or {}):
            cursor = StoredCursor(*inside)
            outcome, confirmation = resume_inside_pass(self._stream, cursor)
            self.cursor = self._adopt(cursor, outcome)
        else:  # only the number of batches is known, as after a change of the world size
            self._skip_to(inside)
            confirmation = Confirmation()
        self._is_resuming = True
        return confirmation

    def _adopt(self, cursor: StoredCursor, outcome: Outcome) -> Cursor:
        """Makes the resumed pass the latest one."""
        self._ahead = outcome.ahead
        self._earlier = list(cursor.record["earlier"])
        self._size = cursor.record["size"]
        self._latest = Cursor(cursor.epoch, cursor.turn, cursor.offset, None, outcome.reader)
        return self._latest

    def _skip_to(self, cursor: Cursor) -> None:
        self.cursor = Cursor(cursor.epoch, max(cursor.turn, 0))
        self._begin_pass()
        for _ in islice(self._batches(is_resuming=True), cursor.offset):
            pass
