"""Kills a user's script from outside, and runs it again."""

import math
import re
import time
from contextlib import suppress

from tests.support.processes import finish, kill_tree, start

# More than one record of any script in the tests.
_BYTES_OF_SOME_STEPS = 2000


def _last_save(folder):
    files = [*folder.rglob("last.ckpt"), *folder.rglob("trainer_state.json")]
    return max((file.stat().st_mtime_ns for file in files), default=None)


def _recorded_bytes(folder):
    return sum(part.stat().st_size for part in folder.glob("**/rank0/*.ledger"))


def _wait_for_steps_after_a_save(process, folder, earlier_save):
    save = earlier_save
    enough = math.inf
    while process.poll() is None:
        with suppress(FileNotFoundError):  # the script deletes its older checkpoints
            if (latest := _last_save(folder)) not in (save, None):
                save = latest
                enough = _recorded_bytes(folder) + _BYTES_OF_SOME_STEPS
            if _recorded_bytes(folder) > enough:
                return
        time.sleep(0.02)


def _output_until_killed(command, folder, variables):
    earlier_save = _last_save(folder)
    with (log := folder.with_suffix(".log")).open("w") as file:
        process = start(*command, cwd=folder, stdout=file, **variables)
        _wait_for_steps_after_a_save(process, folder, earlier_save)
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
