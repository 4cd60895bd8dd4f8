"""The callback and the strategies in a real Trainer on a GPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from lightning_det import DivergenceError
from tests.support.data import WIDTH, shuffled, validation
from tests.support.faults import NAMES, STEP, Faulty, flip_bit
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import AT_EPOCH_END, Recipe, assert_resumes, prepare, train
from tests.trainer.test_stops import with_kill

pytestmark = pytest.mark.gpu
CUDA = {"accelerator": "cuda", "devices": 1}
SLEEP_CYCLES = 100_000_000


class Recurrent(Model):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=3, dropout=0.5)

    def forward(self, rows):
        return super().forward(rows + self.lstm(rows.expand(4, -1, -1))[0][-1])


def recurrent_outcome(root, name, source=None):
    recipe = Recipe(Recurrent, val=validation, save={"every_n_train_steps": 5}, trainer=CUDA)
    run = train(root, with_kill(recipe) if name == "killed" else recipe, name, source)
    return run.state, run.report.status


def test_an_lstm_with_dropout_resumes_in_a_new_process(tmp_path):
    [(state, _)] = on_ranks(recurrent_outcome, tmp_path, "whole", ranks=1)
    assert on_ranks(recurrent_outcome, tmp_path, "killed", ranks=1) == [None]
    source = tmp_path / "killed" / "0000.ckpt"
    assert on_ranks(recurrent_outcome, tmp_path, "resumed", source, ranks=1) == [(state, "verified")]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_resumes_from_every_step(tmp_path, precision):
    loader = partial(shuffled, pin_memory=True)
    trainer = CUDA | {"precision": precision, "accumulate_grad_batches": 3, "val_check_interval": 2}
    assert_resumes(tmp_path, Recipe(train=loader, val=validation, trainer=trainer))


def resumes_on_nccl(root, strategy):
    assert_resumes(root, Recipe(val=validation, options=None, trainer=CUDA | {"strategy": strategy}), every=3)
    return torch.distributed.get_backend()


@pytest.mark.parametrize("strategy", ["det_ddp", "det_fsdp"])
def test_the_strategies_resume_on_nccl(tmp_path, strategy):
    assert on_ranks(resumes_on_nccl, tmp_path, strategy, ranks=1) == ["nccl"]


class RunsAhead(Faulty):
    """Never waits for the GPU, and keeps it busy for longer than the host needs for a step."""

    def note(self, *arguments):
        pass

    def log(self, *arguments, **options):
        pass

    def on_before_backward(self, loss):
        torch.cuda._sleep(SLEEP_CYCLES * (20 if self.is_due and self.kind else 1))


@pytest.mark.parametrize("kind", NAMES)
def test_late_digests_name_the_true_step(tmp_path, kind):
    flip_bit(torch.ones(1, device="cuda"))  # loading its kernel waits for the GPU
    recipe = Recipe(partial(RunsAhead, None), partial(shuffled, pin_memory=True), save=AT_EPOCH_END, trainer=CUDA)
    source = train(tmp_path, recipe).checkpoints[0]
    run = prepare(tmp_path, replace(recipe, model=partial(RunsAhead, kind)), "resumed", source)
    with pytest.raises(DivergenceError) as caught:
        run.fit()
    assert (caught.value.step, caught.value.kind, caught.value.names) == (STEP, kind, [NAMES[kind]])
    assert run.trainer.global_step > STEP + 1
    assert not run.checkpoints


class ForbidsWaiting(pl.Callback):
    def on_train_batch_start(self, trainer, *arguments):
        torch.cuda.set_sync_debug_mode("error" if 6 <= trainer.global_step < 19 else "default")

    def on_exception(self, *arguments):
        torch.cuda.set_sync_debug_mode("default")


class Waits(RunsAhead):
    def on_before_backward(self, loss):
        loss.item()


def test_recording_and_verifying_never_wait_for_the_gpu(tmp_path):
    recipe = Recipe(partial(RunsAhead, None), partial(shuffled, pin_memory=True), validation)
    recipe.callbacks, recipe.save = lambda: [ForbidsWaiting()], {"every_n_train_steps": 5}
    recipe.trainer = CUDA | {"max_epochs": 5, "logger": False}
    source = train(tmp_path, replace(recipe, callbacks=list)).checkpoints[0]
    recipe.save = None
    assert train(tmp_path, recipe, "fresh").trainer.global_step == 20
    assert train(tmp_path, recipe, "resumed", source).report.verified_steps == 15
    with pytest.raises(RuntimeError, match="synchronizing"):
        train(tmp_path, replace(recipe, model=partial(Waits, None)), "control")
