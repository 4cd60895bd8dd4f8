"""Runs programs on real ranks, forked from one process that has already paid for the imports of a first fit.

No rank serves twice: the package tells a process's first fit from its later ones, and sets flags for good.
"""

import gc
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

from tests.differential.observation import Observation
from tests.differential.program import Program
from tests.differential.script import run_rank
from tests.support.processes import Job, free_port, kill_tree

SEED = 11
_SECONDS_TO_A_HANG = 120


class RunFailed(Exception):
    pass


class Launcher:
    def __init__(self, script=run_rank):
        """`script` runs a program on one rank, under some host."""
        self._script = script

    def __enter__(self):
        self._connection, theirs = multiprocessing.Pipe()
        self._server = Job(1, _serve, theirs, self._script)
        theirs.close()
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._connection.close()

    def observe(self, program, callback=None, seed=SEED):
        """`callback` makes the callback for each fit."""
        self._connection.send((program, callback, seed))
        outcome = self._connection.recv()
        if isinstance(outcome, RunFailed):
            raise outcome
        return outcome


def _serve(connection, script):
    multiprocessing.set_start_method("fork", force=True)  # for the loaders' workers too
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        script(Program(saves=True), None, 0, Path(folder), 0)
    forget_accelerates_ranks()
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
    gc.freeze()  # or each child's first collection would copy every page
    while True:
        request = connection.recv()
        with tempfile.TemporaryDirectory() as folder:
            outcome = _run(script, *request, Path(folder))
        connection.send(outcome)


def forget_accelerates_ranks():
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def _run(script, program, callback, seed, folder):
    port, ranks = free_port(), {}
    for rank in range(program.ranks):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        ranks[receiver] = multiprocessing.Process(
            target=_rank, args=(sender, port, script, program, callback, seed, folder, rank)
        )
        ranks[receiver].start()
        sender.close()
    whole, waiting = Observation(), set(ranks)
    try:
        while waiting:
            if not (ready := wait(waiting, _SECONDS_TO_A_HANG)):
                return RunFailed("a rank hangs")
            waiting.remove(ready[0])
            if isinstance(outcome := ready[0].recv(), RunFailed):
                return outcome
            whole.add(outcome)
        return whole
    except EOFError:
        return RunFailed("a rank died")
    finally:
        for receiver, process in ranks.items():
            if process.is_alive():
                kill_tree(process.pid)
            process.join()
            receiver.close()


def _rank(sender, port, script, program, callback, seed, folder, rank):
    if program.ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=str(program.ranks))
    try:
        sender.send(script(program, callback, seed, folder, rank))
    except BaseException:
        sender.send(RunFailed(traceback.format_exc()))
