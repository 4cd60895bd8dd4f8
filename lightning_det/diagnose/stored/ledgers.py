"""Finds the ledgers at a path, and reads a run's records along one branch."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from lightning_det.diagnose.outcome import CannotTellError
from lightning_det.ledger.codec import PART_NAME, DamagedError, decode_header
from lightning_det.ledger.header import Header, Verdict
from lightning_det.ledger.reader import BYTES_FOR_HEADER, UnreadableError, divergence_mark, read_header, read_part
from lightning_det.ledger.record import END, Record, When
from lightning_det.ledger.store import DEFAULT_FOLDER, PRIVATE_FOLDER, PRUNED_FILE, Segment, Store, without_password

_RANK_FOLDER = re.compile(r"rank(\d+)")
_CONTINUATION = re.compile(r"-from-\w+-(\d+)$")


class Folder(Store):
    """Any folder. As a store it holds one segment, whatever the folder is called."""

    def __init__(self, location: str) -> None:
        try:
            super().__init__(location)
            _ = self.fs
        except Exception as error:  # each remote store has exceptions of its own
            raise CannotTellError(without_password(f"cannot open {location}: {error}")) from error

    def __str__(self) -> str:
        return self.shown(self.root)

    @property
    def location(self) -> str:
        """The URL to open the folder by. It may hold a password, so `str` is for showing."""
        return self.url(self.root or "/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.root)

    @property
    def parent(self) -> "Folder":
        """The topmost folder, or a bucket, is its own."""
        return self._at(posixpath.dirname(self.root) or self.root)

    def child(self, name: str) -> "Folder":
        return self._at(f"{self.root}/{name}")

    def _at(self, root: str) -> "Folder":
        other = copy(self)
        other.root = root.rstrip("/")
        return other

    def path(self, segment: Segment, rank: int, file: str) -> str:
        return f"{self.root}/rank{rank}/{file}"

    def listing(self, *inside: str) -> list[str]:
        """Empty for a file, and for a folder that is closed to the user."""
        try:
            return self.names_in(*inside) if self.fs.isdir("/".join((self.root, *inside))) else []
        except PermissionError:
            return []

    def children(self) -> list["Folder"]:
        return list(map(self.child, self.listing()))

    def parts(self) -> dict[int, list[str]]:
        """The ledger files of each rank, in the order they were written."""
        found = {}
        for rank in filter(None, map(_RANK_FOLDER.fullmatch, self.listing())):
            names = filter(None, map(PART_NAME.fullmatch, self.listing(rank[0])))
            found[int(rank[1])] = [name[0] for name in sorted(names, key=lambda name: int(name[2]))]
        return {rank: names for rank, names in sorted(found.items()) if names}


def first_batch_in(part: str) -> int:
    return int(part.partition("-")[0])


@dataclass
class Branch:
    """One segment: what one call of `fit` recorded."""

    folder: Folder
    segment: Segment
    parts: dict[int, list[str]]
    header: Header
    problems: dict[str, None] = field(default_factory=dict)  # grows as the records are read

    @property
    def first_batch(self) -> int:
        """A continuation's name has it, also once its first files are pruned."""
        if continuation := _CONTINUATION.search(self.segment.name):
            return int(continuation[1])
        return min(first_batch_in(names[0]) for names in self.parts.values())

    @property
    def environment(self) -> dict[str, Any]:
        return self.header.get("environment", {})

    @property
    def label(self) -> str | None:
        """The name that the user gave in `branch`."""
        return self.header.get("branch")

    @property
    def ranks(self) -> range:
        return range(self.environment.get("world size", max(self.parts) + 1))

    @property
    def has_diverged(self) -> bool:
        return any(divergence_mark(self.folder, self.segment, rank) is not None for rank in self.parts)

    @property
    def verdict(self) -> Verdict | None:
        """That of a resume. The ranks agree on it, and each new part repeats it."""
        rank = min(self.parts)
        with suppress(UnreadableError):  # `records` reports it
            return read_part(self.folder, self.segment, rank, self.parts[rank][-1]).verdict
        return None

    def continues(self, other: "Branch") -> bool:
        return other is not self and self.segment.name.endswith(other.segment.suffix_of_continuations(self.first_batch))

    def records(self, rank: int) -> Iterator[Record]:
        names = self.parts.get(rank, [])
        where = self.folder.shown(self.folder.path(self.segment, rank, ""))
        if not names or not (names[0].endswith("-0.ledger") or PRUNED_FILE in self.folder.listing(f"rank{rank}")):
            self.problems[f"the {'first ledger file' if names else 'ledger'} in {where} is missing"] = None
        unread = iter(names)
        name = next(unread, None)
        follows_gap = True
        while name:
            if follows_gap:  # a step that the ledger has lost is no difference between the runs
                first_batch = first_batch_in(name)
            try:
                part = read_part(self.folder, self.segment, rank, name)
            except UnreadableError as error:
                self.problems[str(error)] = None
                return
            yield from (replace(record, first_batch=first_batch) for record in part.records)
            following = next(unread, None)
            if following and not part.next_name:
                self.problems[f"the ledger file {where}{name} is cut short"] = None
            elif following != part.next_name:
                self.problems[f"the ledger file {where}{part.next_name} is missing"] = None
            follows_gap = following != part.next_name
            name = following


@dataclass
class History:
    """A run's records along one branch: those of each ancestor up to where its child began, then the branch's own."""

    line: list[Branch]

    @property
    def tip(self) -> Branch:
        return self.line[-1]

    @property
    def problems(self) -> list[str]:
        return [problem for branch in self.line for problem in branch.problems]

    @property
    def ignore(self) -> list[str]:
        """The paths that any of the branches has left out of its records."""
        return [path for branch in self.line for path in branch.header.get("ignore", ())]

    def records(self, rank: int) -> Iterator[Record]:
        for branch, child in zip(self.line, self.line[1:], strict=False):
            if rank in branch.ranks:
                # A validation that was pending at the checkpoint is in both ledgers.
                first = next(child.records(rank), None) if rank in child.ranks else None
                end = When(child.first_batch - 1, END, 0, 0, 0).order
                end = min(end, first.when.order) if first else end
                yield from takewhile(lambda record: record.when.order < end, branch.records(rank))  # noqa: B023
        yield from self.tip.records(rank)


@dataclass
class Tree:
    """The branches of one run, oldest first. `chosen` is the one that a path pointed into."""

    branches: list[Branch]
    chosen: Branch | None = None

    @property
    def run(self) -> str:
        return self.branches[0].segment.run

    @property
    def folder(self) -> Folder:
        return self.branches[0].folder.parent

    def damaged_headers(self) -> list[str]:
        """Checks the header of every file, also of those that lie outside the history that is read."""
        found = []
        for branch in self.branches:
            for rank, name in ((rank, name) for rank, names in branch.parts.items() for name in names):
                try:
                    read_header(branch.folder, branch.segment, rank, name)
                except UnreadableError as error:
                    found.append(str(error))
        return found

    def parent_of(self, branch: Branch) -> Branch | None:
        older = self.branches[: self.branches.index(branch)]
        return next(filter(branch.continues, older), None)

    def history(self, tip: Branch | None = None) -> History:
        """Without `tip` or a chosen branch, it ends in the newest branch that has a record or a damaged file."""
        not_empty = (item for item in reversed(self.branches) if next(item.records(0), None) or item.problems)
        line = [tip or self.chosen or next(not_empty, self.branches[-1])]
        while parent := self.parent_of(line[0]):
            line.insert(0, parent)
        return History(line)


def _header(folder: Folder, parts: dict[int, list[str]]) -> Header:
    """The first header that can be read. Damage is reported when the records are read."""
    for rank, names in parts.items():
        for name in names:
            try:
                return decode_header(folder.read(f"{folder.root}/rank{rank}/{name}", BYTES_FOR_HEADER)).header
            except (DamagedError, OSError):
                continue
    return {}


def _branch(folder: Folder, run: str | None, name: str | None) -> Branch | None:
    """A `run` or `name` of None is taken from the header, since the user may have renamed the folder."""
    if not (parts := folder.parts()):
        return None
    header = _header(folder, parts)
    name = name or str(header.get("segment", folder.name))
    return Branch(folder, Segment(run or str(header.get("run", folder.parent.name)), name), parts, header)


def tree_in(folder: Folder, run: str | None = None) -> Tree | None:
    """The run whose segments are the folder's children. A segment's name always has a dash."""
    branches: list[Branch] = []
    for child in folder.children():
        if "-" in child.name and (branch := _branch(child, run, child.name)):
            run = branch.segment.run
            branches.append(branch)
    return Tree(branches) if branches else None


def _tree_around(chosen: Branch) -> Tree:
    siblings = tree_in(chosen.folder.parent, chosen.segment.run)
    others = [
        branch
        for branch in (siblings.branches if siblings else ())
        if branch.header.get("segment", branch.segment.name) == branch.segment.name != chosen.segment.name
        and branch.header.get("run", chosen.segment.run) == chosen.segment.run
        and branch.folder.root != chosen.folder.root
    ]
    return Tree(sorted([*others, chosen], key=lambda branch: branch.segment.name), chosen)


def trees_at(place: Folder) -> list[Tree]:
    """`place` is a ledger file, the folder of a rank, segment or run, a `ledger_dir`, or a `default_root_dir`."""
    if PART_NAME.fullmatch(place.name):
        place = place.parent
    if _RANK_FOLDER.fullmatch(place.name) and place.parent.parts():
        place = place.parent
    if branch := _branch(place, None, None):
        return [_tree_around(branch)]
    if tree := tree_in(place):
        return [tree]
    for store in (place.child(DEFAULT_FOLDER), place.child(PRIVATE_FOLDER), place):
        runs = (tree_in(child, child.name if child.child(child.name).parts() else None) for child in store.children())
        if trees := list(filter(None, runs)):
            return trees
    return []
