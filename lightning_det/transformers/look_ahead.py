"""A resume's first batch was loaded before the save, so it is loaded again from the data as it was then.

Accelerate reads one batch ahead, and workers copy the data as their epoch begins. Since then, a callback may have
changed the collator, or the collator may have counted its calls.
"""

import numbers
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning_det.core.run import Run
from lightning_det.data.loader_group import LoaderGroup
from lightning_det.state.user.stored import State

if TYPE_CHECKING:
    from transformers import Trainer

_MARK = "before loading"


class LookAhead:
    def __init__(self, trainer: "Trainer", run: Run, group: LoaderGroup, *, is_wrapped: bool) -> None:
        self._trainer = trainer
        self._user_state = run.user_state
        self._group = group
        self._is_wrapped = is_wrapped
        self._first_step = trainer.state.global_step
        self._steps_change_data: bool | None = None  # None until this process has taken a step
        self._saved: State | None = None

    def resume(self, saved: State) -> None:
        self._saved = saved

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        saved = self._saved
        self._saved = None
        if self._group.streams:  # a stream's position has its state
            yield from batches
            return
        has_workers = self._group.loaders[0].loader.num_workers > 0
        if saved and _MARK in saved["marks"]:
            self._user_state.go_back(saved, _MARK)
            first = list(islice(batches, 1))
            self._user_state.restore_again(saved)
            self._group.loaders[0].search_rngs_again()  # the restore may have put new objects in their places
            yield from first
        elif has_workers:
            self._user_state.mark(_MARK)
        for batch in batches:
            yield batch
            if self._is_wrapped and not has_workers:
                self._mark_if_needed()

    def _mark_if_needed(self) -> None:
        """A mark costs a comparison. So it precedes only planned saves, unless each step changes the data."""
        state = self._trainer.state
        if self._steps_change_data is None and state.global_step > self._first_step:
            self._steps_change_data = self._has_data_changed()
        is_save_due = state.save_steps > 0 and (state.global_step + 1) % state.save_steps == 0
        if is_save_due or self._steps_change_data:
            self._user_state.mark(_MARK)
        else:
            self._user_state.forget_marks()

    def _has_data_changed(self) -> bool:
        """Only numbers count, since many datasets open a file or fill a cache on first use."""
        collator = id(self._trainer.data_collator)
        for change in self._user_state.watch.compare().changes:
            is_in_data = change.place.is_in_dataset or any(each.identity == collator for each in change.place.holders)
            if is_in_data and isinstance(change.value, numbers.Number) and not change.was_unset:
                return True
        return False
