"""The `track` or `ignore` line that would help with a difference."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from lightning_det.core.options import Options
from lightning_det.ledger.finding import Finding
from lightning_det.ledger.ignored import IGNORABLE_KINDS
from lightning_det.state.unsaved import track_line

_LAST_INDEX = re.compile(r"(?<!^batch)\[\d+\]$")
_MOST_NAMES = 8


@dataclass
class Advice:
    options: Options
    unsaved: Callable[[], list[str]]
    changed_at_start: str | None = None  # what a hook changed between the loading and the first step

    def on(self, finding: Finding) -> tuple[str, ...]:
        lines = []
        if self.changed_at_start and finding.changes_training:
            lines.append(f"On this resume, {self.changed_at_start}.")
        if paths := self.unsaved():
            lines.append(
                f"Training changes {', '.join(f'self.{path}' for path in paths)}, which no checkpoint holds. "
                f"To have it saved from now on, pass {track_line(self.options.track, paths)}."
            )
        names = dict.fromkeys(_LAST_INDEX.sub("", name) for names in finding.differing.values() for name in names)
        if finding.differing.keys() <= set(IGNORABLE_KINDS) and 0 < len(names) <= _MOST_NAMES and "batch" not in names:
            ignore = json.dumps([*self.options.ignore, *names])
            lines.append(f"If training does not depend on what differs, pass Deterministic(ignore={ignore}).")
        return tuple(lines)
