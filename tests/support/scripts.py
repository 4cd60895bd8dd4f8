"""Kills a user's script from outside, and runs it again."""

import re
import time

from tests.support.processes import finish, kill_tree, start

# More than a header and a first record with its names.
_BYTES_OF_SOME_STEPS = 4000


def _has_gone_past_a_checkpoint(folder):
    parts = [part for part in folder.rglob("*.ledger") if int(part.name.partition("-")[0])]
    return any(folder.rglob("last.ckpt")) and any(part.stat().st_size > _BYTES_OF_SOME_STEPS for part in parts)


def assert_survives_a_kill(root, *command, **variables):
    """The script saves `last.ckpt` below its working directory, resumes from it, and prints its final weights."""
    for folder in (whole := root / "whole", killed := root / "killed"):
        folder.mkdir()
    [weights] = re.findall(r"Weights: \w{16}", finish(start(*command, cwd=whole, **variables)))

    with (root / "killed.log").open("w") as log:
        process = start(*command, cwd=killed, stdout=log, **variables)
        while process.poll() is None and not _has_gone_past_a_checkpoint(killed):
            time.sleep(0.02)
        kill_tree(process.pid)
        process.wait()
    assert process.returncode < 0 and weights not in (text := (root / "killed.log").read_text()), text

    output = finish(start(*command, cwd=killed, **variables))
    assert "lightning_det: resume verified" in output and weights in output, output
    assert output.count("lightning_det: ") == 1, output
