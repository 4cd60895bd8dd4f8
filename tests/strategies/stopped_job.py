"""A script for real launchers to stop: `stopped_job.py ROOT STRATEGY DEVICES (whole | stop | fail | resume)`.

With `stop`, each rank leaves a file and then waits inside a step for its signal. A job that SLURM restarts resumes.
"""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

from tests.support.data import shuffled, validation
from tests.support.namespace import pl
from tests.support.runs import Recipe, prepare
from tests.support.signals import wait_until

STOPPED_AT = 4


class Leaves(pl.Callback):
    def __init__(self, root, action):
        self.root, self.action = root, action

    def on_before_backward(self, trainer, *arguments):
        if trainer.global_step == STOPPED_AT and self.action == "stop":
            self.wait_for_signal(trainer)
        if trainer.global_step == STOPPED_AT and self.action == "fail" and trainer.global_rank == 1:
            raise ValueError("the real error")
        if self.action == "stop" and trainer.global_step + 1 == trainer.estimated_stepping_batches:
            wait_until(lambda: trainer.received_sigterm)  # a longer job would still be running

    def wait_for_signal(self, trainer):
        reading, writing = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writing)
        (self.root / f"waiting{trainer.global_rank}").touch()
        os.set_blocking(reading, True)
        while os.read(reading, 1)[0] not in (signal.SIGTERM, signal.SIGUSR1):
            pass
        signal.set_wakeup_fd(-1)

    def on_train_end(self, trainer, module):
        weights = [parameter.tolist() for parameter in (*module.parameters(), *module.buffers())]
        outcome = [weights, trainer.strategy.report.status]
        (self.root / f"{self.action}{trainer.global_rank}.json").write_text(json.dumps(outcome))


def main(root, strategy, devices, action):
    root, action = Path(root), "resume" if os.environ.get("SLURM_RESTART_COUNT") else action
    in_slurm = "SLURM_JOB_ID" in os.environ
    savers = [] if in_slurm or action == "whole" else [pl.callbacks.OnExceptionCheckpoint(root)]
    recipe = Recipe(
        train=partial(shuffled, 48, num_workers=2),
        val=validation,
        callbacks=lambda: [Leaves(root, action), *savers],
        save=None,
        trainer={"strategy": strategy, "devices": int(devices), "enable_checkpointing": bool(savers)},
        options=None,
    )
    prepare(root, recipe, action).fit()  # Lightning finds the checkpoint of either kind


if __name__ == "__main__":
    main(*sys.argv[1:])
