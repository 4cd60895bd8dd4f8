"""Short steps are written several at a time, but a kill must lose no more of them than the manual says."""

import math

import pytest
import torch

from lightning_det import DeterministicLoop
from lightning_det.core import ledger
from lightning_det.ledger.codec import decode
from lightning_det.ledger.record import STEP
from tests.core.plain_host import Program


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SECONDS_OF_A_PILE", math.inf)
    program = Program(tmp_path)
    program.start(None)
    next(program.run.batches(program.loader, 0))
    yield program
    program.run.close()


def unwritten(program, folder):
    """The steps that a kill would lose now."""
    [file] = folder.rglob("*.ledger")
    return program.run.position.batches - len(decode(file.read_bytes()).records)


def unwritten_after_each(program, folder, steps):
    counts = []
    for _ in range(steps):
        program.step(program.loader.dataset[0])
        counts.append(unwritten(program, folder))
    return counts


def test_at_most_seven_steps_wait_beside_the_running_one(program, tmp_path):
    assert max(unwritten_after_each(program, tmp_path, 20)) == 7
    assert unwritten(program, tmp_path) > 0
    program.run.close()
    assert unwritten(program, tmp_path) == 0


def test_slow_steps_never_wait(program, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SECONDS_OF_A_PILE", 0)
    assert max(unwritten_after_each(program, tmp_path, 10)) == 0


def test_the_steps_that_prove_a_resume_never_wait(program, tmp_path):
    assert unwritten_after_each(program, tmp_path, 3)[-1] > 0
    program.save()
    assert unwritten(program, tmp_path) == 0
    assert unwritten_after_each(program, tmp_path, 101) == [0] * 100 + [1]


def test_a_bookmark_lies_after_the_piled_steps_even_if_the_ranks_have_not_agreed(program, tmp_path):
    assert unwritten_after_each(program, tmp_path, 3)[-1] > 0
    assert program.run.ledger.bookmark().records == 3


def test_a_hand_written_loop_piles_its_steps_too(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SECONDS_OF_A_PILE", math.inf)
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def written():
        records = [record for file in tmp_path.rglob("*.ledger") for record in decode(file.read_bytes()).records]
        return sum(record.when.moment == STEP for record in records)

    waiting = []
    with DeterministicLoop(model, optimizer, ledger_dir=tmp_path) as loop:
        for step in loop.steps(20):
            waiting.append(step - written())
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert max(waiting) == 7
    assert written() == 20
