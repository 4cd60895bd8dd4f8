"""The `track` or `ignore` line that would help with a difference."""

import re
from dataclasses import dataclass

from lightning_det.core.options import Options
from lightning_det.core.phrases import Phrases
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.ignored import IGNORABLE_KINDS
from lightning_det.state.user.advice import joined, listed, name_for_track, shortened
from lightning_det.state.user.component import UserState

_LAST_INDEX = re.compile(r"(?<!^batch)\[\d+\]$")
_MOST_NAMES = 8


@dataclass
class Advice:
    options: Options
    phrases: Phrases
    user_state: UserState
    changed_at_start: str | None = None  # what the user's code changed between the loading and the first step

    def on(self, finding: Finding) -> tuple[str, ...]:
        lines = []
        if self.changed_at_start and finding.changes_training:
            lines.append(f"On this resume, {self.changed_at_start}.")
        if suspects := shortened(self.user_state.lost_values.suspects):
            lines.append(f"Training had changed {listed(suspects)}, which this resume did not get back.{self._track()}")
        names = dict.fromkeys(_LAST_INDEX.sub("", name) for names in finding.differing.values() for name in names)
        if finding.differing.keys() <= set(IGNORABLE_KINDS) and 0 < len(names) <= _MOST_NAMES and "batch" not in names:
            ignore = self.phrases.passing("ignore", joined(self.options.ignore, list(names)))
            lines.append(f"If training does not depend on what differs, pass {ignore}.")
        return tuple(lines)

    def _track(self) -> str:
        """The sentence with the `track` line, for those of the unrestored values that it can store."""
        locator = self.user_state.watch.locator()
        names = [name for path in self.user_state.lost_values.unrestored if (name := name_for_track(locator, path))]
        if not names:
            return ""
        track = self.phrases.passing("track", joined(self.options.track, shortened(names)))
        return f" To have that saved from now on, pass {track}."
