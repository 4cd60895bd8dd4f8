"""A script that never imports the package is killed at random moments. `make soak` sets KILLS to 20."""

import os
import random
import secrets
import sys
import time

import psutil
import pytest

from tests.autoresume.commands import SCRIPT, results_in, to_its_end, until_step
from tests.support.processes import kill_tree

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", 2))
# At most, between two kills. The script's two fits together outlast all kills.
STEPS = 24


@pytest.mark.parametrize("ranks", [1, 3])
def test_it_ends_with_the_weights_of_the_uninterrupted_run(tmp_path, ranks):
    seed = int(os.environ.get("SEED", secrets.randbits(32)))
    print(f"SEED={seed}")
    dice = random.Random(seed)
    steps_in_epoch = 24 // ranks
    command = (sys.executable, SCRIPT, ranks, (KILLS + 1) * STEPS // (2 * steps_in_epoch) + 1)
    whole = results_in(to_its_end(tmp_path / "whole", *command))
    assert len(whole) == 2

    outputs = []
    for _ in range(KILLS):
        every = dice.choice(["1", "5", "0.2s"])
        process, log = until_step(tmp_path / "killed", *command, every=every, steps=dice.randint(1, STEPS - 4))
        time.sleep(dice.uniform(0, 0.12))
        ranks_left = psutil.Process(process.pid).children(recursive=True)
        how = dice.choice([kill_tree, kill_tree, kill_tree, lambda pid: psutil.Process(pid).terminate()])
        how(process.pid)
        status = process.wait(120)
        psutil.wait_procs(ranks_left, timeout=5)
        outputs.append(log.read_text())
        print(status, every, [line for line in outputs[-1].splitlines() if "lightning_det: " in line])
        assert status != 0, outputs[-1]
    outputs.append(to_its_end(tmp_path / "killed", *command))

    assert results_in(outputs[-1]) == whole
    assert not [output for output in outputs if "DivergenceError" in output or "unverifiable" in output]
    for fit in ("fit-0", "fit-1"):
        assert len(list((tmp_path / "killed" / "job" / fit).glob("*.ckpt"))) <= 2
