"""A trace: the operators that ran, in order, with the fingerprints of what went in and came out."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_det.diagnose.trace.sites import Line, Site

# Entries that stand for no operator: the batch as the step gets it, and values that the training is judged by.
BATCH = "the batch"
RESULT = "a result"
# The output of a collective, which may not have arrived when the call returns.
PENDING = "pending"
ALLOCATIONS = frozenset(
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
)


class Value(NamedTuple):
    """`sort` is "tensor", "sparse", "generator" or "plain". Tensors that share memory have one `storage` number.

    Where NaNs and infinities are traced, `rows` tells which rows of the tensor hold any.
    """

    sort: str
    digest: str
    storage: int | None = None
    rows: tuple[bool, ...] | None = None


class Operation(NamedTuple):
    """In a backward pass, `node` is the autograd node at work and `forward` the site of the call that made it."""

    name: str
    stage: str
    site: int
    inputs: list[Value]
    outputs: list[Value]
    is_view: bool = False
    node: str | None = None
    forward: int | None = None


@dataclass
class Trace:
    sites: list[Site]
    operations: list[Operation]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps([self.sites, self.operations]))

    @classmethod
    def read(cls, path: Path) -> "Trace":
        sites, operations = json.loads(path.read_text())
        return cls(
            [Site(tuple(Line(*line) for line in lines), *rest) for lines, *rest in sites],
            [
                Operation(name, stage, site, [Value(*one) for one in ins], [Value(*one) for one in outs], *rest)
                for name, stage, site, ins, outs, *rest in operations
            ],
        )
