"""The JSON in each ledger part: its header, and a resume's verdict. docs/formats.md describes both.

A header needs no key: a reader takes a default for a missing one, and an empty header stands for an unreadable one.
"""

from collections.abc import Sequence
from typing import Any, TypedDict


class RunSettings(TypedDict, total=False):
    """What a run tells its ledger's writer."""

    seed: int
    environment: dict[str, Any]  # as `environment.describe` gives it, with the host's additions
    every_n_steps: int
    ignore: Sequence[str]
    branch: str | None  # the name that the user gave to the latest deliberate change
    branched_at: str  # in a branch's first segment: the part that the checkpoint pointed at
    branched_after: int  # and the number of that part's records before the checkpoint


class Header(RunSettings, total=False):
    """The writer adds where the part belongs, so that a reader can tell a misplaced file."""

    format: int
    run: str
    segment: str
    rank: int
    part: str


class Verdict(TypedDict):
    """A resume's report, without its reason, which may hold the user's paths."""

    status: str
    verified_steps: int
    is_final: bool  # or the comparison was still under way
