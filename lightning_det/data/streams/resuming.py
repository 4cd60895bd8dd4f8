"""Brings a stream back to a stored position. There are two ways, and the digests of its batches decide between them:

1. Load the stream's own `state_dict` from a few batches before the position, and read those batches.
2. Fast-forward: read the pass again from its start. `cycling.py` may spare it the reading of earlier epochs.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from lightning_det.data.confirmation import Confirmation
from lightning_det.data.streams.reading import END, PassReader
from lightning_det.data.streams.reporting import matched, mismatched
from lightning_det.data.streams.stored import BetweenPasses, OwnState, StoredCursor
from lightning_det.data.streams.stream import Stream
from lightning_det.objects.paths import Path
from lightning_det.objects.rngs import digest, get_state, set_state

# A progress bar is shown for this many batches more than it takes to confirm a state.
_SHOWN_FROM_BATCHES = 2


@dataclass
class Outcome:
    """Where an attempt has left the stream."""

    reader: PassReader
    ahead: list[Any] = field(default_factory=list)  # batches past the position, which were read to confirm it
    compared: int = 0
    matches: bool = False


def resume_inside_pass(stream: Stream, cursor: StoredCursor) -> tuple[Outcome, Confirmation]:
    attempts = _Attempts(stream, cursor)
    # Training goes on from the plain fast-forward even if its batches differ, and an error in it is the stream's own.
    outcome = _first_that_matches(attempts, cursor) or attempts.fast_forward(cursor)
    attempts.redo_outside_changes()
    confirmation = matched(stream, outcome.compared) if outcome.matches else mismatched(stream, cursor)
    return outcome, confirmation


def _first_that_matches(attempts: "_Attempts", cursor: StoredCursor) -> Outcome | None:
    """Tries each way once, where it may do better than a plain fast-forward.

    The fast-forward here also restores the values next to one that could not be stored. That is right for an epoch
    counter next to an open file, and wrong for that file's number. Only the batches can tell which it is.
    """
    record = cursor.record
    if record["earlier"]:  # an iterator that continues from pass to pass can be read only once
        return None
    fast_forward = functools.partial(attempts.fast_forward, cursor.with_held_back_values())
    ways: list[Callable[[], Outcome]] = [attempts.load_own_state] if record["mark"] else []
    if record["mark"] and not record["mark_is_confirmed"]:
        ways.insert(0, fast_forward)  # early in a pass, too few batches follow the state to trust it
    elif cursor.has_held_back_values():
        ways.append(fast_forward)
    for way in ways:
        with suppress(Exception):  # a state that does not fit can fail in any way
            outcome = way()
            if outcome.matches:
                return outcome
    return None


def resume_between_passes(
    stream: Stream, stored: BetweenPasses, *, thorough: bool
) -> tuple[Outcome | None, Confirmation]:
    """Restores the stored values if the next pass needs no more. Otherwise resumes the last pass, at its end."""
    outcome = None
    confirmation = Confirmation()
    last = StoredCursor(*stored["last"]) if stored["last"] else None
    if last and stored["is_whole"]:
        # A batch that is taken from a queue only to be compared would be lost.
        if thorough and not stream.holds_a_channel and _can_repeat_first_batch(stream, last):
            is_same_data = _Attempts(stream, last).first_batch_matches()
            confirmation = matched(stream, 1) if is_same_data else mismatched(stream, last)
    elif last and _needs_only_stored_values(stream, stored, last):
        confirmation = matched(stream, 1)
    elif last:
        before_attempts = stream.state.undo_point()
        outcome, confirmation = resume_inside_pass(stream, last)
        if outcome.matches and last.record["is_exhausted"]:
            outcome.reader.pull()  # runs the stream's code after its last batch
        outcome.reader.close()
        if outcome.matches:
            return outcome, confirmation
        stream.stop_workers()
        before_attempts.undo()  # the stored values will not replace those that the script has loaded itself
        if last.record["was_changed"]:  # a hook has changed the stream since, so other batches prove nothing
            confirmation = Confirmation()

    stream.state.load_state_dict(stored["carried"])
    for workers, state in zip(stream.workers, stored["workers"], strict=False):
        workers.restore(state)
    return outcome, confirmation


def _can_repeat_first_batch(stream: Stream, last: StoredCursor) -> bool:
    """Whether reading the first batch of the last pass would give the same one again, and use up no iterator."""
    record = last.record
    if record["earlier"] or stream.is_an_iterator or stream.state.iterators():
        return False
    return not record["was_changed"] and record["first"] == 0


def _needs_only_stored_values(stream: Stream, stored: BetweenPasses, last: StoredCursor) -> bool:
    """Whether the stream can do without the values that could not be stored, such as the name of its latest file.

    The last pass is the test: its start lacks such values too, and it must still give the same first batch.
    """
    if not _can_repeat_first_batch(stream, last) or last.at_start["is_whole"] or None in stored["workers"]:
        return False
    return _Attempts(stream, last).first_batch_matches()


class _Attempts:
    """Each attempt undoes the one before, and begins from the stream's stored values at the pass's start."""

    def __init__(self, stream: Stream, cursor: StoredCursor) -> None:
        self._stream = stream
        self._cursor = cursor
        self._record = cursor.record
        self._before_resume = stream.state.undo_point()
        self._rngs = stream.state.rngs()
        self._rngs_before_resume = {name: get_state(rng) for name, rng in self._rngs.items()}
        self._reader: PassReader | None = None
        self._digests_at_start: dict[Path, int] = {}
        self._rng_digests_at_start: dict[str, int] = {}

    def load_own_state(self) -> Outcome:
        assert self._record["mark"]
        offset, own_state = self._record["mark"]
        reader = self._start_pass(self._cursor, own_state)
        reader.start_from(offset, own_state, self._record)
        outcome = Outcome(reader, matches=True)
        for _ in self._with_progress(self._record["pulled"] - offset):
            self._read_batch(outcome)
            if not outcome.matches:
                return outcome
        if self._record["is_exhausted"]:  # a state can give the last batches rightly, and then go on past the end
            outcome.matches = reader.pull() is END
        return outcome

    def fast_forward(self, start: StoredCursor) -> Outcome:
        """Begins with the values in `start`, and goes on to the position even after a batch has differed."""
        offset = self._cursor.offset
        self._stream.cycling.prepare_fast_forward(start)
        reader = self._start_pass(start, {})
        outcome = Outcome(reader, matches=True)
        has_same_workers = self._record["worker_counts"] == self._stream.worker_counts()
        for _ in self._with_progress(self._record["pulled"] - reader.first):
            is_first = reader.pulled == reader.first
            batch = self._read_batch(outcome)
            if batch is END:
                break
            if is_first and not outcome.matches and reader.first < offset and has_same_workers:
                # The stream may have gone to its position by itself. Skipping batches again would lose them.
                reader.renumber_from(offset)
                return Outcome(reader, [batch], 1, self._record["digests"].get(offset) == reader.first_digest)
        return outcome

    def first_batch_matches(self) -> bool:
        """Reads only the pass's first batch, and leaves the stream as it was."""
        try:
            reader = self._start_pass(self._cursor, {})
            return reader.pull() is not END and reader.first_digest == self._record["digests"][reader.first]
        except Exception:  # stored values that do not fit can fail in any way
            return False
        finally:
            self._undo()

    def redo_outside_changes(self) -> None:
        """The last attempt went back to the pass's start, which also undid what training had changed since."""
        self._stream.state.redo_outside_changes(self._before_resume, self._digests_at_start, self._record["at_save"])
        for name, rng in self._rngs.items():
            # A generator that the writer drew from and the attempt did not is one that the model shares.
            if name in self._record["drawn"] and self._rng_digests_at_start[name] == digest(rng):
                set_state(rng, self._rngs_before_resume[name])

    def _start_pass(self, start: StoredCursor, own_state: OwnState) -> PassReader:
        stream = self._stream
        record = start.record
        if self._reader:
            self._undo()
        earlier = record["earlier"]
        stream.state.load_state_dict(earlier[0]["drift"] if earlier else start.at_start)
        stored_workers = earlier[0]["workers"] if earlier else record["workers"]
        for workers, state in zip(stream.workers, stored_workers, strict=False):
            workers.restore(state, own_state.get("workers"))
        self._digests_at_start = stream.state.digests()
        self._rng_digests_at_start = {name: digest(rng) for name, rng in self._rngs.items()}
        for each in earlier:
            reader = PassReader(stream, each["keys"])
            for _ in self._with_progress(each["pulled"]):
                reader.pull()
            if each["is_exhausted"]:
                reader.pull()
            reader.close()
        self._reader = PassReader(stream, record["keys"], record["first"])
        return self._reader

    def _read_batch(self, outcome: Outcome) -> Any:
        """Pulls a batch, compares it if its digest is stored, and keeps it if the loop has yet to train on it."""
        reader = outcome.reader
        number = reader.pulled
        expected = None if self._stream.cycling.is_skipping else self._record["digests"].get(number)
        batch = reader.pull()
        if batch is END:
            outcome.matches = False
            return END
        if number >= self._cursor.offset:
            outcome.ahead.append(batch)
        if expected is not None:
            outcome.compared += 1
            outcome.matches &= expected == reader.latest_digest()
        return batch

    def _undo(self) -> None:
        if self._reader:
            self._reader.close()
        self._stream.stop_workers()
        self._before_resume.undo()
        for name, rng in self._rngs.items():
            set_state(rng, self._rngs_before_resume[name])

    def _with_progress(self, batches: int) -> Iterator[int]:
        stream = self._stream
        if stream.surroundings.shows_progress and batches > stream.batches_to_confirm + _SHOWN_FROM_BATCHES:
            yield from tqdm(range(batches), "Fast-forwarding the data stream", unit="batch")
        else:
            yield from range(batches)
