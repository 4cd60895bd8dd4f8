"""Where the script stands in the body of `steps`, by the line of the function that holds it."""

from types import FrameType


class BodyLines:
    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._last_of_training: int | None = None
        self._may_skip_training = False

    def follow(self, frame: FrameType | None) -> None:
        self._frame = frame
        self._last_of_training = None
        self._may_skip_training = False

    @property
    def present(self) -> int | None:
        return self._frame.f_lineno if self._frame else None

    def note_training(self) -> None:
        if line := self.present:
            self._last_of_training = max(line, self._last_of_training or 0)

    def note_step_without_training(self) -> None:
        self._may_skip_training = True

    def has_skipped_training(self) -> bool:
        """Whether a script that trains only in some steps has passed all the lines at which it did."""
        line = self.present
        return bool(self._may_skip_training and line and self._last_of_training and line > self._last_of_training)
