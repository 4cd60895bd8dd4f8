"""Runs one program as a failure prints it, and lists the first broken relation of each kind."""

import sys

from lightning_det import Deterministic
from tests.differential.launcher import Launcher
from tests.differential.oracle import harms
from tests.differential.program import Loader, Program, Randomness

if __name__ == "__main__":
    program = eval(sys.argv[1], {"Program": Program, "Loader": Loader, "Randomness": Randomness})
    with Launcher() as launcher:
        found = harms(launcher, program, Deterministic)
    for kind in dict.fromkeys(map(type, found)):
        first, *others = (harm for harm in found if type(harm) is kind)
        print(f"{kind.__name__}: {first}" + (f"\n(and {len(others)} more)" if others else ""), end="\n\n")
    print(f"{len(found)} broken relations")
    sys.exit(bool(found))
