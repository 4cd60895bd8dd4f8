"""Drives the command's recorder and judge within this process, which spares starting a Python for each run."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.golden.changes import OTHER_INSTRUCTIONS
from benchmarks.golden.programs import STEPS, Program, train
from lightning_det.diagnose.golden import file
from lightning_det.diagnose.golden.baseline import Baseline
from lightning_det.diagnose.golden.command import record
from lightning_det.diagnose.golden.trial import Trial
from lightning_det.diagnose.inside.host import options_under
from lightning_det.diagnose.inside.join_loop import _ObservedLoop
from lightning_det.diagnose.inside.sketcher import Sketcher
from lightning_det.diagnose.job import Job
from lightning_det.loop.control_flow import ControlFlow, before_each_loop

# Each library reads its variable once, so a run with these needs a process of its own.
_WITHOUT_AVX = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}


class _Ended(BaseException):
    """Ends the program with the notes or with a fault, where the command would kill it."""


class _Job(Job):
    def fail(self, error: str) -> Any:
        raise _Ended(RuntimeError(error))


class _Sketcher(Sketcher):
    def _report(self) -> Any:
        raise _Ended(self._notes)


def trial_of(program: Callable[[], None], steps: int, nudge: float = 0.0) -> Trial:
    """Runs a function that trains in a `DeterministicLoop`."""
    with tempfile.TemporaryDirectory() as folder:
        job = _Job(folder, steps, sketch=True, nudge=nudge)

        def observe(flow: ControlFlow) -> None:
            flow.options = options_under(job, flow.options)
            flow.observer = _Sketcher(job, _ObservedLoop(flow))

        before_each_loop.append(observe)
        try:
            program()
        except _Ended as ended:
            [result] = ended.args
        finally:
            before_each_loop.remove(observe)
    if isinstance(result, Exception):
        raise result
    return Trial.of_ranks([result])


def through_a_file(program: Callable[[], None], steps: int) -> Baseline:
    baseline, _ = record(lambda _, nudge: trial_of(program, steps, nudge), steps)
    with tempfile.TemporaryDirectory() as folder:
        file.write(Path(folder, "golden"), baseline)
        return file.read(Path(folder, "golden"))


@cache
def baseline_before(model: str, precision: str, seed: int) -> Baseline:
    return through_a_file(partial(train, Program(model, precision, "", seed)), STEPS)


def trial_after(program: Program) -> Trial:
    if program.change != OTHER_INSTRUCTIONS:
        return trial_of(partial(train, program), STEPS)
    command = [sys.executable, "-m", __name__, json.dumps(astuple(program))]
    return pickle.loads(
        subprocess.run(command, env=os.environ | _WITHOUT_AVX, stdout=subprocess.PIPE, check=True).stdout
    )


if __name__ == "__main__":
    pickle.dump(trial_of(partial(train, Program(*json.loads(sys.argv[1]))), STEPS), sys.stdout.buffer)
