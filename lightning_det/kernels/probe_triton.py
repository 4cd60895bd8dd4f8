"""A kernel that does nothing, to learn whether Triton can compile and launch. Importing this module imports Triton."""

# Triton reads annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton


def launch() -> None:
    _nothing[(1,)](0)


@triton.jit
def _nothing(unused):
    pass
