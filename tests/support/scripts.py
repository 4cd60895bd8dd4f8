"""Kills a user's script from outside, and runs it again."""

import re
import time

from tests.support.processes import finish, kill_tree, start

# More than a header and a first record with its names.
_BYTES_OF_SOME_STEPS = 4000


def _has_gone_past_a_checkpoint(folder, earlier_segments):
    """A segment's first part begins at its start, and each later one at a checkpoint."""
    parts = [part for part in folder.rglob("*.ledger") if part.parents[1] not in earlier_segments]
    later = [part for part in parts if not part.stem.endswith("-0")]
    has_checkpoint = any(folder.rglob("last.ckpt")) or any(folder.rglob("trainer_state.json"))
    return has_checkpoint and any(part.stat().st_size > _BYTES_OF_SOME_STEPS for part in later)


def _output_until_killed(command, folder, variables):
    earlier_segments = {part.parents[1] for part in folder.rglob("*.ledger")}
    with (log := folder.with_suffix(".log")).open("w") as file:
        process = start(*command, cwd=folder, stdout=file, **variables)
        while process.poll() is None and not _has_gone_past_a_checkpoint(folder, earlier_segments):
            time.sleep(0.02)
        kill_tree(process.pid)
        process.wait()
    assert process.returncode < 0 and "Weights: " not in log.read_text(), log.read_text()
    return log.read_text()


def assert_survives_a_kill(root, *command, arguments=((), ()), **variables):
    """The script saves a checkpoint below its working directory, resumes from it, and prints its final weights.

    It is started once with each of the `arguments`, and killed in all starts but the last.
    """
    for folder in (whole := root / "whole", killed := root / "killed"):
        folder.mkdir()
    [weights] = re.findall(r"Weights: \w{16}", finish(start(*command, cwd=whole, **variables)))
    outputs = [_output_until_killed([*command, *more], killed, variables) for more in arguments[:-1]]
    outputs.append(finish(start(*command, *arguments[-1], cwd=killed, **variables)))
    assert weights in outputs[-1], outputs[-1]
    for output in outputs[1:]:
        assert "lightning_det: resume verified" in output and output.count("lightning_det: ") == 1, output
