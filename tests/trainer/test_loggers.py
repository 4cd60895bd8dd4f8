"""A resume's verdict reaches each logger once."""

import csv
from contextlib import suppress
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_det import DivergenceError
from tests.support.faults import Faulty
from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.runs import AT_EPOCH_END, Recipe, prepare, train

BY_EPOCH = Recipe(save=AT_EPOCH_END)


def in_csv(logger):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(name, float(value)) for row in csv.DictReader(file) for name, value in row.items() if value]


def in_tensorboard(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return [(name, event.value) for name in events.Tags()["scalars"] for event in events.Scalars(name)]


def verdicts(values):
    return sorted((name, value) for name, value in values if name.startswith("lightning_det"))


@pytest.mark.parametrize(
    ("model", "status", "steps"), [(Model, "verified", 8), (partial(Faulty, "grad"), "diverged", 2)]
)
def test_each_logger_gets_the_verdict_once(tmp_path, model, status, steps):
    fresh = pl.loggers.CSVLogger(tmp_path)
    source = train(tmp_path, BY_EPOCH, logger=fresh).checkpoints[0]
    assert in_csv(fresh) and not verdicts(in_csv(fresh))

    loggers = [pl.loggers.CSVLogger(tmp_path, "csv"), pl.loggers.TensorBoardLogger(tmp_path, "board")]
    resumed = prepare(tmp_path, Recipe(model, save=AT_EPOCH_END), "resumed", source, logger=loggers)
    with suppress(DivergenceError):
        resumed.fit()
    expected = [(f"lightning_det/status/{status}", 1), ("lightning_det/verified_steps", steps)]
    assert verdicts(in_csv(loggers[0])) == verdicts(in_tensorboard(loggers[1])) == expected
    assert not verdicts((resumed.trainer.callback_metrics | resumed.trainer.logged_metrics).items())
