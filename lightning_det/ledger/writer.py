"""Appends one rank's records to its segment. A failure gives one warning, is tried again, and stops no training."""

import errno
import math
import time
from collections.abc import Callable
from typing import Any

from lightning_det.ledger.codec import Encoder
from lightning_det.ledger.files import File, LocalFile, RemoteFile
from lightning_det.ledger.header import Header, RunSettings, Verdict
from lightning_det.ledger.record import STEP, Record
from lightning_det.ledger.store import DIVERGED_FILE, Bookmark, Segment, Store, part_name, without_password

_PART_BYTES = 2**20
_SYNC_SECONDS = 30
_MOST_WAITING_PARTS = 64  # beyond these, an outage loses the oldest
# An attempt that hangs before it fails is followed by this many seconds of training for each whole second that it took.
_PAUSE_PER_SECOND_LOST = 20


class Writer:
    def __init__(
        self,
        store: Store,
        segment: Segment,
        rank: int,
        settings: RunSettings,
        warn: Callable[[str], None],
    ) -> None:
        self.failure: str | None = None  # why the store lacks some records at present
        self._store = store
        self._segment = segment
        self._rank = rank
        self._warn = warn
        self._header: Header = {
            "run": segment.run,
            "segment": segment.name,
            "rank": rank,
            **settings,
        }
        self._parts: list[File] = []  # the present one, after the ended ones that the store has yet to get
        self._diverged = self._new_file(DIVERGED_FILE)
        self._encoder = Encoder()
        self._verdict: Verdict | None = None
        self._serial = 0
        self._end = Bookmark("", 0)
        self._latest_bookmark = Bookmark("", 0)
        self._next_sync = math.inf
        self._paused_until = 0.0
        self._given_advice: set[str] = set()

    def start_part(self, first_batch: int) -> None:
        name = part_name(first_batch, self._serial)
        self._serial += 1
        if self._parts:
            self._parts[-1].data += self._encoder.end(name)
        self._encoder = Encoder()
        self._end = Bookmark(name, 0)
        if not self._parts:  # a checkpoint may point at the segment's start already
            self._latest_bookmark = self._end
        part = self._new_file(name)
        part.data += self._encoder.start({**self._header, "part": name})
        if self._verdict:  # so that it outlasts the earlier parts
            part.data += self._encoder.verdict(self._verdict)
        self._parts.append(part)
        if len(self._parts) > _MOST_WAITING_PARTS:
            self._parts.pop(0).close()
        self.sync()

    def bookmark(self) -> Bookmark:
        """Syncs, and tells where the next record will lie. A checkpoint stores that, so a resume needs no search."""
        self.sync()
        self._latest_bookmark = self._end
        return self._end

    def amend_environment(self, items: dict[str, Any], first_batch: int) -> None:
        """Changes the environment from `first_batch` on. Only a header holds the environment, so a new part begins."""
        environment = self._header["environment"]
        if not items.items() <= environment.items():
            self._header["environment"] = environment | items
            if self._parts:
                self.start_part(first_batch)

    def append(self, record: Record) -> None:
        """The record stays in memory until the next `write` or `sync`."""
        if not self._parts:
            return
        if len(self._parts[-1].data) >= _PART_BYTES and record.when.moment == STEP:
            self.start_part(record.when.batch)
        self._end = Bookmark(self._end.part, self._end.records + 1)
        self._parts[-1].data += self._encoder.record(record)

    def write(self) -> None:
        if not self._parts:
            return
        if time.monotonic() >= self._next_sync:
            self.sync()
            # A local file needs one sync after a checkpoint, for a node that dies. More would cost a bucket more files.
            if self._store.is_local and not self.failure:
                self._next_sync = math.inf
        elif not self.failure:
            self._attempt(self._parts[-1].write)

    def note_verdict(self, verdict: Verdict) -> None:
        if verdict != self._verdict:
            self._verdict = verdict
            if self._parts:
                self._parts[-1].data += self._encoder.verdict(verdict)
                self.write()

    def mark_diverged(self, void_from: int | None) -> None:
        """The records from the batch `void_from` on are no evidence for the checkpoints saved so far."""
        part, records = self._latest_bookmark
        line = "" if void_from is None else f"{max(void_from, 0)} {part} {records}"
        self._diverged.data += f"{line}\n".encode()
        self.sync()

    def sync(self) -> None:
        if time.monotonic() >= self._paused_until:
            self._attempt(self._sync)

    def close(self) -> None:
        self._attempt(self._sync)
        for file in (self._diverged, *self._parts):
            file.close()
        self._parts = []
        self._paused_until = math.inf

    def _new_file(self, name: str) -> File:
        path = self._store.path(self._segment, self._rank, name)
        return LocalFile(path) if self._store.is_local else RemoteFile(self._store, path)

    def _sync(self) -> None:
        """In an order that a kill cannot spoil: no record comes before its mark, and no pointer before its part."""
        self._diverged.sync()
        for part in reversed(self._parts):
            part.sync()
        while len(self._parts) > 1:
            self._parts.pop(0).close()
        self.failure = None
        self._next_sync = time.monotonic() + _SYNC_SECONDS

    def _attempt(self, action: Callable[[], None]) -> None:
        began = time.monotonic()
        try:
            action()
        except Exception as error:  # each remote store has exceptions of its own
            now = time.monotonic()
            self._paused_until = now + _PAUSE_PER_SECOND_LOST * math.floor(now - began)
            self._next_sync = now + _SYNC_SECONDS
            self._report(error)

    def _report(self, error: Exception) -> None:
        folder = self._store.url(self._store.path(self._segment, self._rank, ""))
        advice = _advice_on(error, is_local=self._store.is_local)
        self.failure = without_password(
            f"cannot write the ledger in {folder} ({str(error) or repr(error)}). Training goes on and still resumes "
            f"exactly. The write is tried again later; until one succeeds, a resume has no proof. {advice}"
        )
        if advice not in self._given_advice:
            self._given_advice.add(advice)
            self._warn(self.failure)


def _advice_on(error: Exception, *, is_local: bool) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or pass another ledger_dir."
    if isinstance(error, PermissionError) or number == errno.EROFS:
        return "Give this job the right to write there, or pass another ledger_dir."
    if is_local:
        return "Check that folder and its file system, or pass another ledger_dir."
    return "If it lasts, check the URL, the credentials and the connection."
