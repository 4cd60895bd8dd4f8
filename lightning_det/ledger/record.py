"""One step's fingerprints, grouped by kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import xxhash

from lightning_det.hashing.definition import pack

# In their order within a step.
KINDS = (
    "position",
    "batch",
    "rng",
    "lr",
    "hyperparameter",
    "loss",
    "grad",
    "param",
    "buffer",
    "optimizer",
    "tracked",
    "validation",
    "metric",
    "callback",
)
# The values that a checkpoint lacks, after the step that follows it. A difference there is a loss, not a divergence.
UNSAVED = "unsaved"
# Names of these kinds may come and go with a callback, an option or a `self.log` call. So each name keeps its whole
# digest, and is compared only if both runs have it.
SEPARATE_KINDS = ("rng", "hyperparameter", "tracked", "validation", "metric", "callback", UNSAVED)
# What a record is of: a training step, or what came after it. Ledgers store the numbers.
STEP, VALIDATION, END, EPOCH_END = range(4)
MOMENTS_IN_ORDER = (STEP, VALIDATION, EPOCH_END, END)


class Group(NamedTuple):
    """The 64-bit `digest` decides whether a kind is the same. A short tag for each name tells which differ."""

    names: tuple[str, ...]
    digest: int
    tags: bytes

    def tag_of_each(self) -> list[tuple[str, bytes]]:
        width = len(self.tags) // max(len(self.names), 1)
        return [(name, self.tags[width * number : width * (number + 1)]) for number, name in enumerate(self.names)]


class When(NamedTuple):
    """`batch` counts training batches from the start of the run; `step` is the host's count of optimizer steps."""

    batch: int
    moment: int
    step: int
    epoch: int
    batch_idx: int

    @property
    def order(self) -> tuple[int, int]:
        return self.batch, MOMENTS_IN_ORDER.index(self.moment)

    @property
    def spoken(self) -> str:
        return f"step {self.step} (epoch {self.epoch}, batch {self.batch_idx})"


# Kinds and names that are recorded but may differ: buffers that are caches, and the zeros that a resume has put in
# place of spent gradients. Only the running program knows them, so it writes them into its records.
Uncompared = frozenset[tuple[str, str]]


@dataclass
class Record:
    when: When
    groups: dict[str, Group]
    uncompared: Uncompared = frozenset()
    # Its writer recorded at least every n-th step, from the first batch on.
    every_n_steps: int = 1
    first_batch: int = 0
    # Whether its ledger has just the validations and epochs' ends that a longer run would have.
    has_exact_events: bool = True
    # The kinds whose names its writer chose by other rules. Only the names that both runs have are compared.
    kinds_with_other_names: frozenset[str] = frozenset()

    def writer_records(self, batch: int) -> bool:
        """Whether this record's writer would have recorded a step on that batch."""
        return batch >= self.first_batch and batch % self.every_n_steps == 0


def tag_width(kind: str) -> int:
    return 8 if kind in SEPARATE_KINDS else 2


@lru_cache(maxsize=256)
def _digest_of_names(names: tuple[str, ...]) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(names).encode(errors="backslashreplace"))


def group_of(kind: str, names: tuple[str, ...], digests: Sequence[int]) -> Group:
    return group_of_packed(kind, names, pack(digests))


def group_of_packed(kind: str, names: tuple[str, ...], packed: bytes) -> Group:
    tags = packed if kind in SEPARATE_KINDS else memoryview(packed).cast("H")[::4].tobytes()
    return Group(names, xxhash.xxh3_64_intdigest(packed, _digest_of_names(names)), tags)
