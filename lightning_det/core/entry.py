"""This package's entry in a checkpoint. docs/formats.md describes it, and any change to it is a new format."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from lightning_det.compat.entries import migrated
from lightning_det.hashing import FINGERPRINT_VERSION
from lightning_det.ledger.codec import LEDGER_VERSION
from lightning_det.ledger.reader import Place
from lightning_det.ledger.store import Segment
from lightning_det.ledger.text import plain
from lightning_det.objects.keys import KEY_VERSION
from lightning_det.state.extra_tensors import Extra
from lightning_det.state.gradients import GradientState
from lightning_det.state.rngs import RngState
from lightning_det.state.user.stored import State

ENTRY_KEY = "lightning_det"
LOOP_KEY = "lightning_det_loop"
# In a checkpoint folder of Hugging Face's Trainer: the file with the entry, and the file that the Trainer writes last.
ENTRY_FILE = "lightning_det.pt"
STATE_FILE = "trainer_state.json"


class Formats(TypedDict):
    checkpoint: int
    fingerprint: int
    keys: int
    ledger: int


FORMATS = Formats(checkpoint=3, fingerprint=FINGERPRINT_VERSION, keys=KEY_VERSION, ledger=LEDGER_VERSION)


class SeedingState(TypedDict):
    first_seed: int
    fit: int
    beside: dict[str, int]
    branch: int
    apart: dict[str, int]
    is_settled: bool
    before_split: dict[str, int] | None
    streams_lack_new_seed: bool


class Snapshot(TypedDict, total=False):
    """One rank's components at one point, by name. Only those that other code reads are listed."""

    position: Any  # the host's own
    data: Any  # the host's own
    seeding: SeedingState
    generators: RngState
    gradients: GradientState
    user_state: State
    tracked: dict[str, Any]
    digests: dict[str, Any]  # of the state that the checkpoint must give back
    tensors: Extra  # the tensors that the host's checkpoint lacks
    rewind: dict[str, Any]  # what the host saves itself, as it was at a mark
    optimizer_settings: Any  # a loop's rates, from before the code that a resume runs again
    inexact: str


class RankEntry(TypedDict):
    seed: int
    environment: dict[str, Any]
    callback_models: dict[str, int]
    part: str | None  # the ledger's file in which the next record lies
    records_before: int  # in that file
    now: Snapshot
    extended: Snapshot | None  # before a stopped run's closing hooks, for a resume that has steps left


SNAPSHOTS: tuple[Literal["now"], Literal["extended"]] = ("now", "extended")


class LedgerPlace(TypedDict):
    run: str
    segment: str
    batch: int


class _Migrated(TypedDict, total=False):
    validation_change: str  # why this release's validations draw other numbers than the writer's did


class Entry(_Migrated):
    formats: Formats
    writer: str
    seed: int
    components: list[str]
    world_size: int
    inexact: str | None
    branches: list[str]
    ledger: LedgerPlace | None
    outside_tensors: Extra | None  # None where the writer did not look for them
    ranks: list[RankEntry | None]


_KEYS = ("formats", "writer", "seed", "world_size", "inexact", "ledger", "ranks")
_SNAPSHOT_KEYS = ("position", "digests", "tensors")


def entry_in(checkpoint: Mapping[str, Any], path: Any) -> Entry | None:
    """In the latest format."""
    stored = checkpoint.get(ENTRY_KEY)
    if stored is None:
        return None
    _refuse_newer(stored.get("formats", {}), path)
    for key in _KEYS:
        if key not in stored:
            raise _damaged(key, path)
    if not any(stored["ranks"]):
        raise _damaged("the state of any rank", path)
    try:
        entry = cast(Entry, stored if stored["formats"] == FORMATS else migrated(stored, checkpoint))
    except KeyError as error:
        raise _damaged(error.args[0], path) from None
    for own in filter(None, entry["ranks"]):
        for key in (*_SNAPSHOT_KEYS, *entry.get("components", ())):
            if key not in own["now"]:
                raise _damaged(key, path)
    return entry


def named(path: Any) -> str:
    """For messages. Where the script reads the file itself, the path is unknown."""
    return f"checkpoint {plain(path) if path else 'that was loaded'}"


def _refuse_newer(formats: Mapping[str, int], path: Any) -> None:
    for name, version in formats.items():
        latest = cast(int, FORMATS.get(name, 0))
        if version > latest:
            raise RuntimeError(
                f"The {named(path)} has {plain(name)} format {version}, and this lightning-det reads only "
                f"up to {latest}. Upgrade lightning-det to resume from it."
            )


def _damaged(lacking: str, path: Any) -> RuntimeError:
    return RuntimeError(
        f"The {named(path)} is damaged: its {ENTRY_KEY!r} entry lacks {plain(lacking)}. Resume from "
        "another checkpoint, or delete that entry to resume from this one inexactly."
    )


def segment_of(entry: Entry) -> Segment | None:
    ledger = entry["ledger"]
    return Segment(ledger["run"], ledger["segment"]) if ledger else None


def rank_in(entry: Entry, rank: int) -> RankEntry | None:
    return entry["ranks"][rank] if rank < len(entry["ranks"]) else None


def any_rank_in(entry: Entry) -> RankEntry:
    return next(filter(None, entry["ranks"]))


def place_of(entry: Entry, rank: int) -> Place | None:
    """Where that rank's records go on after the checkpoint."""
    ledger = entry["ledger"]
    own = rank_in(entry, rank)
    if not (ledger and own and own["part"]):
        return None
    return Place(Segment(ledger["run"], ledger["segment"]), rank, ledger["batch"], own["part"], own["records_before"])
