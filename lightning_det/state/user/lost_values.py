"""Judges the values that a resume could not restore. Each must be back by itself, or it is lost.

In the run that saves, such a value is *announced* by the save. It is then *due* until a record has its digest.
In the resume it is *pending* until the first step. It is back if it has the saved digest before that step, or the
recorded one after it. Otherwise it is *lost*, and later resumes *inherit* that.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from lightning_det.objects.paths import Path
from lightning_det.objects.restoring import Locator
from lightning_det.objects.saving import Saved, tag_of
from lightning_det.state.user.watch import Watch

# Stands for the digest of a value that cannot be read, and so is never found to be back.
UNKNOWN = 1


def beside(flag: Path, values: list[Saved]) -> list[Saved]:
    """The restored values in a set-up flag's holder. A resume runs the set-up again, which may reset them."""
    restored = (saved for saved in values if "value" in saved and type(saved["value"]) is not bool)
    return [saved for saved in restored if saved["path"][:-1] == flag[:-1] and tag_of(saved) != "clock"]


def _key_of(path: Path) -> str:
    """The path's name in the ledger."""
    return ".".join(f"{step[0]:x}" if type(step) is tuple else str(step) for step in path)


def _name_in(locator: Locator, saved: Saved) -> str:
    """The value's name with the keys of this process's dicts, which the checkpoint does not hold."""
    with suppress(LookupError):
        return locator.name(saved["path"])
    return saved["name"]


class LostValues:
    def __init__(self, watch: Watch) -> None:
        self.wants_digests = True  # of the coming step: a process's first, or the first after a save
        self._watch = watch
        self._pending: dict[str, Saved] = {}  # neither restored nor judged yet, by their names in the ledger
        self._doubted: dict[str, Saved] = {}  # restored, but perhaps changed once too often since
        self._names: dict[str, str] = {}
        self.unrestored: list[Path] = []  # the values that were not back before the first step
        self._set_up_flags: dict[str, list[Path]] = {}  # each flag with the values in its holder
        self._after_step: dict[str, int | None] | None = None  # the digests after this process's first step
        self._announced: set[Path] = set()  # by saves since the latest step began
        self._due: set[Path] = set()  # by earlier saves, and in no record of a later step yet
        self._lost: dict[str, str] = {}  # from the name that a checkpoint may hold to the name that is shown
        self._inherited: list[str] = []
        self._missed_in_first_step: list[str] = []
        # Whether a value counts as back if the first step brings it to its saved digest. That proves nothing for a
        # checkpoint of the run's own first step, as any value would be one step from its start.
        self.may_be_set_up = True

    @property
    def names(self) -> tuple[str, ...]:
        """The values that are lost or not back yet, but for set-up flags that the first step has yet to flip."""
        pending = [self._names[key] for key in self._pending if key not in self._set_up_flags]
        return tuple(dict.fromkeys([*self._inherited, *self._lost.values(), *pending]))

    @property
    def suspects(self) -> list[str]:
        """The values that may explain a divergence. One that is back after a step may have been missed during it."""
        return list(dict.fromkeys([*self.names, *self._missed_in_first_step]))

    @property
    def is_undecided(self) -> bool:
        return bool(self._pending or self._doubted)

    def expect(self, values: Iterable[Saved], set_up_flags: Mapping[Path, list[Saved]], inherited: list[str]) -> None:
        """`values` must come back by themselves. `inherited` names what earlier resumes of this run have lost."""
        locator = self._watch.locator()
        self._pending = {_key_of(saved["path"]): saved for saved in values if "digest" in saved}
        self._names = {key: _name_in(locator, saved) for key, saved in self._pending.items()}
        self._set_up_flags = {_key_of(flag): [each["path"] for each in others] for flag, others in set_up_flags.items()}
        self._inherited = inherited

    def doubt(self, values: Iterable[Saved]) -> None:
        """Called in the first step. Each of these restored values is lost if the writer recorded another after it."""
        self._doubted = {_key_of(each["path"]): each for each in values if "value" in each and tag_of(each) != "clock"}

    def drop_those_back(self) -> None:
        """Called before the first step. The user's own loading hooks have run, and the data is at its position."""
        digests = self._digests(saved["path"] for saved in self._pending.values())
        self._pending = {key: saved for key, saved in self._pending.items() if digests[key] != saved["digest"]}
        self.unrestored = [saved["path"] for saved in self._pending.values()]

    def _digests(self, paths: Iterable[Path]) -> dict[str, int | None]:
        """The digests of the values that are there now, by their names in the ledger."""
        paths = list(paths)
        if not paths:  # the usual case, which must not cost a step anything
            return {}
        locator = self._watch.locator()
        return {_key_of(path): locator.digest(path) for path in paths}

    def announce(self, paths: Iterable[Path]) -> None:
        """Notes values that a save has left out. The next step's record gets their digests, for a resume to compare.

        So does the record of a step that is under way, since a resume may take that step again.
        """
        self._announced.update(paths)
        self.wants_digests = True

    def begin_step(self) -> None:
        self._due |= self._announced
        self._announced = set()

    def digests_after_step(self) -> dict[str, int]:
        """The digests for a step's record. There are none except after a save or a resume."""
        paths = self._due | self._announced
        self._due = set()
        self.wants_digests = bool(self._announced)
        if self._after_step is None:
            paths.update(saved["path"] for saved in self._doubted.values())
            for key, saved in self._pending.items():
                paths.update([saved["path"], *self._set_up_flags.get(key, ())])
        digests = self._digests(paths)
        if self._after_step is None:
            self._after_step = digests
        return {key: digests[key] or 0 for key in sorted(digests)}

    def judge(self, matches: Mapping[str, bool]) -> None:
        """Called for the first step's record. `matches` says which digests equal those that the writer recorded."""
        for key, saved in self._pending.items():
            is_as_saved = self.may_be_set_up and (self._after_step or {}).get(key) == saved["digest"]
            has_left_others = all(matches.get(_key_of(path)) for path in self._set_up_flags.get(key, ()))
            if not (matches.get(key, is_as_saved) and has_left_others) or saved["digest"] == UNKNOWN:
                self._lost[saved["name"]] = self._names[key]
        for key, saved in self._doubted.items():
            if not matches.get(key, True):
                self._lost[saved["name"]] = saved["name"]
        self._doubted = {}
        self._missed_in_first_step = [self._names[key] for key in self._pending]
        self._pending = {}

    def for_checkpoint(self, transient: Collection[str], replaced_each_step: Collection[Path]) -> list[str]:
        """The losses that later resumes inherit. A value that each step replaces is judged anew by each resume."""
        names = [*self._inherited, *self._lost, *self._not_yet_back(replaced_each_step)]
        return [name for name in dict.fromkeys(names) if name not in transient]

    def _not_yet_back(self, replaced_each_step: Collection[Path]) -> list[str]:
        """The pending values that count as lost in a save that comes before the first step is judged."""
        awaited = {
            key: saved
            for key, saved in self._pending.items()
            if key not in self._set_up_flags and saved["path"] not in replaced_each_step
        }
        digests = self._digests(saved["path"] for saved in awaited.values())
        return [saved["name"] for key, saved in awaited.items() if digests[key] != saved["digest"]]
