"""The words of the core's messages that depend on the host."""

import json
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Phrases:
    call: str  # how the user passes options, with {} for them
    users_code: str  # what runs between the steps, such as "a hook"
    seeding: str  # how to seed, as the start of a sentence
    has_commands: bool = False  # whether a resume's message can point at `lightning-det check` and `show`
    on_loading: str = ""  # a sentence on what the user must load themselves
    on_data: str = ""  # a sentence on further causes of other data

    def passing(self, option: str, value: str | Sequence[str]) -> str:
        """The line to paste."""
        return self.call.format(f"{option}={json.dumps(value, ensure_ascii=False)}")
