"""One fit in a job's folder: all that a host calls. The host adds only how it writes and loads a checkpoint.

saver = Saver(settings, ranks, messages)
if save := saver.open(described):
    load(save.path)
saver.begin()
for step in steps:
    if saver.schedule.is_due(step):
        saver.save(write, step, notes)
saver.finish(write, step, notes, is_early=False)
saver.close()

All ranks make each call. Rank 0 alone works on the folder, and tells the others.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from lightning_det.autoresume import variables
from lightning_det.autoresume.configuration import Configuration, Described, of_program
from lightning_det.autoresume.entropy import keep_seeds
from lightning_det.autoresume.errors import FolderError
from lightning_det.autoresume.saves import Save, Saves
from lightning_det.autoresume.schedule import Schedule
from lightning_det.autoresume.settings import Settings
from lightning_det.core.messages import Messages
from lightning_det.ranks.group import Ranks

T = TypeVar("T")
# Writes a checkpoint into an empty folder, and gives its path.
Write = Callable[[Path], Path]


class Saver:
    def __init__(self, settings: Settings, ranks: Ranks, messages: Messages) -> None:
        self._folder = settings.folder
        self._is_by_command = settings.is_by_command
        self._ranks = ranks
        self._messages = messages
        self._go_to(ranks.broadcast(self._folder.next_fit))
        self.schedule = Schedule(settings.interval, ranks)
        self.resumed: Save | None = None
        self._latest: Save | None = None
        self._seeds: list[str | None] = []
        self._failure: str | None = None  # of this rank, in the save that is under way
        self._is_open = False
        self._has_ended = False

    def _go_to(self, fit: Path) -> None:
        self.path = fit
        self._saves = Saves(fit)
        self._configuration = Configuration(fit)

    @property
    def has_stopped_for_good(self) -> bool:
        """Whether the script has ended this fit before its limit, in an earlier start."""
        return self.resumed is not None and self.resumed.is_final and self.resumed.notes["is_early"]

    @property
    def has_saves(self) -> bool:
        """Only rank 0 knows."""
        return bool(self._saves.checkpoints())

    def _on_first_rank(self, action: Callable[[], T]) -> T:
        """Gives its result on all ranks, or raises its error on all."""
        result: Any = None
        if self._ranks.rank == 0:
            try:
                result = action()
            except (FolderError, OSError) as error:
                result = error
        result = self._ranks.broadcast(result)
        if isinstance(result, Exception):
            raise result
        return result

    # The start.

    def open(self, described: Described) -> Save | None:
        """Gives the save to go on from."""
        self._folder.is_in_fit = True
        self._is_open = True
        self._on_first_rank(lambda: self._folder.lock(self._messages))
        described = of_program(with_arguments=self._is_by_command) | described
        self._go_to(self._on_first_rank(lambda: self._choose_fit(described)))
        self.expect("program", described)
        self.resumed, damaged = self._on_first_rank(self._saves.latest_whole)
        self._latest = self.resumed
        instead = f"goes on from {self.resumed.path}" if self.resumed else "starts anew, as there is no earlier save"
        if damaged:
            self._messages.warn(f"{damaged[0]} is damaged, so this fit {instead}.")
        if self.resumed and self.resumed.is_final:
            self._messages.inform(
                f"this fit had finished, and is loaded from {self.resumed.path}. To train again, use another folder."
            )
        return self.resumed

    def _choose_fit(self, described: Described) -> Path:
        return self._folder.choose_fit(lambda fit: Configuration(fit).is_stored("program", described))

    def expect(self, stage: str, described: Described) -> None:
        """Raises if the folder has saves of a fit that was described otherwise."""
        self._on_first_rank(lambda: self._configuration.add(stage, described, has_saves=self.has_saves))

    def begin(self) -> None:
        """Called when the fit is fully described. Nothing in the folder is changed before."""
        self._seeds = self._ranks.exchange(os.environ.get(variables.SEED))
        if self._ranks.rank == 0:
            with suppress(OSError):  # each save tries again, and warns
                self._write_description()

    def _write_description(self) -> None:
        self._configuration.write()
        keep_seeds(self._folder.path, self._seeds)

    @property
    def replaces_other_fit(self) -> bool:
        """Whether a fit with another configuration had begun here, and saved nothing. Only rank 0 knows."""
        return self._configuration.is_other

    # A save.

    def save(self, write: Write, step: int, notes: dict[str, Any], *, is_final: bool = False) -> None:
        """A save that fails leaves the earlier ones as they are, and does not end the training."""
        try:
            written = write(self._on_first_rank(self._new_draft))
            failures = self._ranks.exchange(self._failure)
            if failure := next(filter(None, failures), None):
                raise _WriteError(failure)
            self._on_first_rank(lambda: self._commit(written, step, notes, is_final))
        except (OSError, _WriteError) as error:
            self._messages.warn(
                f"cannot save step {step} in {self.path} ({error}). Training goes on, but a new start would go back "
                f"to {self._latest.path.name if self._latest else 'the beginning'}."
            )
        self._failure = None
        if self._ranks.rank == 0:
            with suppress(OSError):  # the next save tries again
                self._saves.delete_drafts()
        self.schedule.restart(step)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For a host, around the part of its save in which no rank waits for another."""
        try:
            yield
        except Exception as error:  # each file format reports a full disk in its own way
            self._failure = repr(error)

    def _new_draft(self) -> Path:
        self._write_description()
        return self._saves.new_draft()

    def _commit(self, written: Path, step: int, notes: dict[str, Any], is_final: bool) -> None:
        earlier = self._latest
        self._latest = self._saves.commit(written, step, notes, is_final=is_final)
        with suppress(OSError):  # the next save tries again
            self._saves.keep_only([save.number for save in (earlier, self._latest) if save])

    # The end.

    def finish(self, write: Write, step: int, notes: dict[str, Any], *, is_early: bool) -> None:
        """Called when the fit has ended without an error. If that was early and after a signal, it is only paused."""
        is_paused = any(self._ranks.exchange(self.schedule.has_had_signal)) and is_early
        if not (self.resumed and self.resumed.is_final and self.resumed.step == step):
            self.save(write, step, notes | {"is_early": is_early}, is_final=not is_paused)
        self._has_ended = True

    def close(self) -> None:
        """In a notebook, the next fit takes the place of one that was interrupted. A command starts anew for that."""
        if not self._is_open:
            return
        self._is_open = False
        self.schedule.close()
        self._folder.is_in_fit = False
        if self._ranks.rank == 0 and (self._has_ended or self._is_by_command):
            self._folder.count.pass_fit(has_finished=self._has_ended)
        if not self._is_by_command:
            self._folder.unlock()


class _WriteError(Exception):
    pass
