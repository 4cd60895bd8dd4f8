"""Lightning's handlers are in place during a finder's trials and its own teardown, where its loops are not ours."""

import os
import signal
from functools import partial

import pytest

from tests.support.namespace import pl
from tests.support.processes import on_ranks
from tests.support.runs import Recipe, prepare, train
from tests.support.signals import slurm_variables
from tests.trainer.test_stops import Interrupts


def signalled_in_teardown(root, number, **trainer):
    """Moving a large model off its GPU takes seconds."""

    class Signals(pl.plugins.TorchCheckpointIO):
        def teardown(self):
            signal.raise_signal(number)

    run = train(root, Recipe(), max_steps=2, plugins=[Signals()], **trainer)
    return run.trainer.state.finished, run.trainer.received_sigterm


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["SIGTERM", "requeue"])
def test_a_signal_in_the_teardown_lets_the_fit_end(tmp_path, number):
    os.environ.update(slurm_variables(tmp_path))
    assert signalled_in_teardown(tmp_path, number) == (True, number == signal.SIGTERM)


def test_also_on_several_ranks(tmp_path):
    ending = partial(signalled_in_teardown, strategy="det_ddp", devices=2)
    assert on_ranks(ending, tmp_path, signal.SIGTERM, ranks=2) == [(True, True)] * 2


class Finder(pl.callbacks.LearningRateFinder):
    """As in Lightning's manual, it searches within the training. Before that, no handler is in place."""

    def on_fit_start(self, *arguments):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 0:
            self.lr_find(trainer, module)


def with_a_finder_that_gets(root, number):
    finder = Finder(num_training_steps=12, update_attr=False, early_stop_threshold=None)
    run = prepare(root, Recipe(callbacks=lambda: [finder]), "finding")
    interrupts = Interrupts("on_after_backward", partial(signal.raise_signal, number))
    run.model.on_after_backward = partial(interrupts.strike, run.trainer)
    return run


def test_sigterm_stops_a_finder(tmp_path):
    run = with_a_finder_that_gets(tmp_path, signal.SIGTERM)
    with pytest.raises(SystemExit):
        run.fit()
    assert run.trainer.received_sigterm and not run.checkpoints


def test_a_requeue_waits_for_a_finder(tmp_path):
    os.environ.update(slurm_variables(tmp_path))
    with_a_finder_that_gets(tmp_path, signal.SIGUSR1).fit()
    assert (tmp_path / "scontrol.called").read_text() == "requeue 77\n"
