"""A resume from a save at the top of a step runs the code above that save again, and must not count it twice."""

from types import FrameType
from typing import Any

from lightning_det.core.components import part_of
from lightning_det.core.run import Run
from lightning_det.loop.position import LoopPosition
from lightning_det.objects.paths import path_to
from lightning_det.objects.restoring import take_back


class RepeatedTop:
    """As a component, it saves the line of a save at the top, which tells that call from the script's other saves."""

    def __init__(self, run: Run, position: LoopPosition) -> None:
        self._run = run
        self._position = position
        self._frame: FrameType | None = None
        self._saved_line: int | None = None
        self._saved_values: Any = None  # until the repeated step ends

    def follow(self, frame: FrameType | None) -> None:
        """Takes the function that iterates `steps`, or None once that is over."""
        self._frame = frame

    def state_dict(self) -> int | None:
        is_at_top = self._position.batch_begun and self._position.counts.is_at_top
        return self._frame.f_lineno if self._frame and is_at_top else None

    def load_state_dict(self, state: int | None) -> None:
        resume = self._run.resume
        if state and resume and resume.is_own and not resume.new_branch:
            self._saved_line = state
            self._saved_values = part_of(resume.snapshot, ("tracked", "user_state"))

    def is_at_save(self) -> bool:
        """Whether the script has come to the save that it was resumed from."""
        return bool(self._saved_values) and self.state_dict() == self._saved_line

    def restore_values(self) -> None:
        self._run.components.restore(part_of(self._saved_values, ["tracked"]))
        self._run.user_state.restore_again(self._saved_values["user_state"])
        self._take_back_to_loaded()
        self._saved_values = None

    def _take_back_to_loaded(self) -> None:
        """A restore leaves alone the numbers that the script has loaded by itself, such as a scheduler's."""
        saved = {each["path"]: each["value"] for each in self._saved_values["user_state"]["now"] if "value" in each}
        comparison = self._run.user_state.watch.compare()
        loaded = []
        for change in comparison.changes:
            value = saved.get(path_to(change.place))
            if isinstance(value, int | float) and change.node and change.node.summary == value:
                loaded.append(change)
        take_back(comparison, loaded)

    def announce_values(self) -> None:
        """Called at a save. This step's record then shows a resume whether it has counted anything twice."""
        if self.state_dict():
            user_state = self._run.user_state
            user_state.lost_values.announce(path_to(change.place) for change in user_state.watch.compare().changes)

    def end_step(self) -> None:
        """Called before the step is recorded. The script may not have come to its save again."""
        if self._saved_values:
            self._run.user_state.lost_values.doubt(self._saved_values["user_state"]["now"])
        self._saved_values = None
