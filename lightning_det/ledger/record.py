"""One step's fingerprints, grouped by kind."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import xxhash

KINDS = ("batch", "rng", "lr", "loss", "grad", "param", "buffer", "optimizer", "metric", "callback")
# These may come and go with a callback or a `self.log` call, so each is kept whole and compared on its own.
SEPARATE_KINDS = ("rng", "metric", "callback")
# What a record is of: a training step, the validation after it, or the end of a run whose last step it was.
STEP, VALIDATION, END = range(3)


class Group(NamedTuple):
    """The 64-bit `digest` decides whether a kind is the same. A short tag for each name tells which differ."""

    names: tuple[str, ...]
    digest: int
    tags: bytes

    def tag_of_each(self) -> list[tuple[str, bytes]]:
        width = len(self.tags) // max(len(self.names), 1)
        return [(name, self.tags[width * number : width * (number + 1)]) for number, name in enumerate(self.names)]


class When(NamedTuple):
    """`batch` counts training batches from the start of the run; `step` is Lightning's `global_step`."""

    batch: int
    moment: int
    step: int
    epoch: int
    batch_idx: int

    @property
    def order(self) -> tuple[int, int]:
        return self.batch, self.moment


@dataclass
class Record:
    when: When
    groups: dict[str, Group]


def tag_width(kind: str) -> int:
    return 8 if kind in SEPARATE_KINDS else 2


@lru_cache(maxsize=256)
def _digest_of_names(names: tuple[str, ...]) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(names).encode(errors="backslashreplace"))


def group_of(kind: str, names: tuple[str, ...], digests: Sequence[int]) -> Group:
    packed = struct.pack(f"<{len(digests)}Q", *digests)
    tags = packed if kind in SEPARATE_KINDS else memoryview(packed).cast("H")[::4].tobytes()
    return Group(names, xxhash.xxh3_64_intdigest(packed, _digest_of_names(names)), tags)


def differences(expected: Record, found: Record) -> dict[str, tuple[str, ...]]:
    """The kinds that differ, earliest in the step first, each with the names that differ."""
    differing = {}
    empty = Group((), 0, b"")
    for kind in KINDS:
        old, new = expected.groups.get(kind, empty), found.groups.get(kind, empty)
        if old.digest == new.digest:
            continue
        changed = set(old.tag_of_each()) ^ set(new.tag_of_each())
        names = dict.fromkeys(name for name, tag in (*new.tag_of_each(), *old.tag_of_each()) if (name, tag) in changed)
        if kind not in SEPARATE_KINDS:
            differing[kind] = tuple(names)
        elif shared := tuple(filter((set(old.names) & set(new.names)).__contains__, names)):
            differing[kind] = shared
    return differing
