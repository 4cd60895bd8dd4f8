"""What the package adds to a step on the host, and where that time goes.

The GPU has next to nothing to do in these steps. Timing each part in a loop of its own would show a fraction of its
cost, since a real step pushes the package's code and tensors out of the CPU's caches.
"""

import signal
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import pytorch_lightning as pl

from benchmarks import models
from benchmarks.fitting import BARE, STOCK, fit, repeating
from benchmarks.timing import OURS, judged
from benchmarks.turns import trainees
from benchmarks.zoo_steps import compare

# The checkout's own folder may be named like the package.
ROOT = str(Path(__file__).parents[1])
# By the number of tensors to fingerprint.
MOST_MILLISECONDS = {100: 0.4, 1000: 1.0}
SECONDS_BETWEEN_SAMPLES = 0.0005
SECONDS_OF_SAMPLES = 4
UNSAMPLED_STEPS = 16
# A sample counts for the innermost of these files on its stack.
PARTS = {
    "lightning_det/objects/rngs.py": "reading the generators",
    "lightning_det/kernels/launcher.py": "launches and their events",
    "lightning_det/hashing/cuda.py": "launches and their events",
    "lightning_det/hashing/": "checking the tensors, and hashing the host's",
    "lightning_det/ledger/tensors.py": "listing the tensors",
    "lightning_det/ledger/": "naming, encoding and writing",
    "lightning_det/": "following the loop",
}
# The package calls this code too, but it would run anyway.
OTHERS = ("pytorch_lightning/", "benchmarks/", "torch/utils/data/")


def _layers(tensors: int) -> models.Job:
    """A layer has a weight and a bias, each with a gradient, two moments and a count of steps."""
    model, (rows,) = models.many_layers(tensors // 10)
    model.precision = "32-true"
    return model, (rows.cuda(),)


def measure() -> None:
    with trainees(STOCK, OURS, BARE) as (stock, ours, bare):
        for tensors, most in MOST_MILLISECONDS.items():
            for name, contender in [(OURS, ours), (BARE, bare)]:
                cost = compare(partial(_layers, tensors), stock, contender)
                step = cost.stock_seconds * 1e3
                added = step * (cost.time.value - 1)
                print(f"A step with {tensors} tensors takes {step:.2f} ms under {STOCK}, and {cost.time} with {name}")
                print(f"  That adds {added:.2f} ms, {judged(added, most)}", flush=True)


def _part_of(frame: FrameType | None) -> str | None:
    """None outside the package."""
    while frame:
        file = frame.f_code.co_filename.removeprefix(ROOT)
        if any(folder in file for folder in OTHERS):
            return None
        for path, part in PARTS.items():
            if path in file:
                return part
        frame = frame.f_back
    return None


class _Samples(pl.Callback):
    def __init__(self) -> None:
        self.seconds: Counter[str | None] = Counter()
        self._last = 0.0

    def _take(self, _: int, frame: FrameType | None) -> None:
        """A signal waits for a running call of C, so a sample stands for all the time since the last."""
        elapsed = time.perf_counter() - self._last
        self.seconds[_part_of(frame)] += elapsed
        self._last = time.perf_counter()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == UNSAMPLED_STEPS:
            self._last = time.perf_counter()
            signal.signal(signal.SIGALRM, self._take)
            signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_SAMPLES, SECONDS_BETWEEN_SAMPLES)
        elif self.seconds.total() > SECONDS_OF_SAMPLES:
            signal.setitimer(signal.ITIMER_REAL, 0)
            trainer.should_stop = True


def profile() -> None:
    for tensors in MOST_MILLISECONDS:
        model, batch = _layers(tensors)
        samples = _Samples()
        loader = repeating(*batch, steps=20_000)
        trainer = fit(OURS, model, loader, max_epochs=1, callbacks=[samples], accelerator=batch[0].device.type)
        steps = trainer.global_step - UNSAMPLED_STEPS
        print(f"Where a step with {tensors} tensors spends its time, in ms")
        for part, seconds in samples.seconds.most_common():
            print(f"  {seconds * 1e3 / steps:7.3f}  {part or 'outside the package'}", flush=True)
