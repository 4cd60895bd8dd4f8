"""A signal or an exception on one rank ends all ranks."""

import os
import signal
from dataclasses import replace
from functools import partial

import pytest

from tests.core.test_agreement import ddp
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import assert_same_ending, train
from tests.trainer.test_stops import Interrupts


def interrupt_one_rank(root, rank, act):
    own = act if int(os.environ["LOCAL_RANK"]) == rank else None
    callbacks = [Interrupts("on_after_backward", own), pl.callbacks.OnExceptionCheckpoint(root)]
    chosen = replace(ddp(enable_checkpointing=True), callbacks=lambda: callbacks[: 1 + (act is terminate)], save=None)
    try:
        train(root, chosen, "interrupted")
    except (Exception, SystemExit) as error:
        return type(error).__name__


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def resumes_after_sigterm(root):
    resumed = train(root, ddp(), "resumed", root / "on_exception.ckpt")
    assert_same_ending(train(root, ddp()), resumed)
    return resumed.report.status


@pytest.mark.parametrize("rank", [0, 2])
def test_sigterm_on_one_rank_stops_all_between_steps(tmp_path, rank):
    assert on_ranks(interrupt_one_rank, tmp_path, rank, terminate) == ["SIGTERMException"] * 3
    assert on_ranks(resumes_after_sigterm, tmp_path) == ["restored"] * 3


def test_an_exception_on_one_rank_hangs_nobody(tmp_path):
    ended = on_ranks(interrupt_one_rank, tmp_path, 1, partial(divmod, 1, 0))
    assert ended[1] == "ZeroDivisionError"
    assert all(ended)
