"""Fits that run side by side and take short turns on one GPU, so that a host's changing speed falls on all alike.

Each contender has a process of its own, since the flags, kernels and hooks of one would slow the others. The card
holds all their models at once.
"""

import gc
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from benchmarks.fitting import ON_GPU, WARM_UP_STEPS, fit, quieten, repeating
from benchmarks.models import Job

_MOST_STEPS = 20_000


class Turn(NamedTuple):
    seconds_a_step: float
    # In bytes, since the fit began.
    peak_memory: int


class Trainee:
    """A contender's process."""

    def __init__(self, contender: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender, other_end))
        self._process.start()
        other_end.close()

    def begin(self, build: Callable[[], Job]) -> None:
        """Starts a fit. Its ``answer`` comes when it has warmed up."""
        self._pipe.send(build)

    def take_turn(self, steps: int) -> Turn:
        self._pipe.send(steps)
        return self.answer()

    def end(self) -> None:
        """Ends the fit. Its ``answer`` comes when its memory is free."""
        self._pipe.send(0)

    def answer(self) -> Any:
        answer = self._pipe.recv()
        if isinstance(answer, RuntimeError):
            raise answer
        return answer

    def close(self) -> None:
        # A SIGTERM would only ask a fit to stop after its step, and it may be waiting for a turn.
        self._process.kill()
        self._process.join()


@contextmanager
def trainees(*contenders: str) -> Iterator[list[Trainee]]:
    started = [Trainee(contender) for contender in contenders]
    try:
        yield started
    finally:
        for trainee in started:
            trainee.close()


class _TakesTurns(pl.Callback):
    """A turn's first step is not timed: it fills the host's caches and the GPU's queue again.

    The others are timed by events in that queue, so no wait disturbs them, whether the host or the GPU sets their pace.
    """

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._untimed_step = WARM_UP_STEPS - 1
        self._steps = 1

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self._untimed_step:
            self._start.record()
        if trainer.global_step < self._untimed_step + self._steps:
            return
        self._end.record()
        self._end.synchronize()
        seconds = self._start.elapsed_time(self._end) / 1e3 / self._steps
        self._pipe.send(Turn(seconds, torch.cuda.memory_stats()["requested_bytes.all.peak"]))
        self._steps = self._pipe.recv()
        self._untimed_step = trainer.global_step + 1
        trainer.should_stop = not self._steps


def _serve(contender: str, pipe: Connection) -> None:
    quieten()
    while True:
        build = pipe.recv()
        failure = None
        try:
            _train(contender, build, pipe)
        except RuntimeError as error:
            failure = RuntimeError(f"under {contender}: {error}")
        gc.collect()
        torch.cuda.empty_cache()
        pipe.send(failure)


def _train(contender: str, build: Callable[[], Job], pipe: Connection) -> None:
    model, batch = build()
    torch.cuda.reset_peak_memory_stats()
    loader = repeating(*batch, steps=_MOST_STEPS)
    options = ON_GPU | {"precision": model.precision}
    fit(contender, model, loader, max_steps=_MOST_STEPS, callbacks=[_TakesTurns(pipe)], **options)
