"""Set-ups that every data-parallel strategy must resume. As a script, it tries them under det_horovod."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch.utils import data

from tests.support.data import BATCH, Rows, StatefulStream, shuffled, validation
from tests.support.model import Model
from tests.support.runs import AT_VALIDATION_END, Recipe, assert_resumes
from tests.trainer import test_loops as loops

ROWS = 48


def weighted():
    return data.DataLoader(Rows(ROWS), BATCH, sampler=data.WeightedRandomSampler([1] * ROWS, ROWS, False))


def recipe(model=Model, train=None, options=None, save=None, **trainer):
    base = Recipe(model, train or partial(shuffled, ROWS), validation, trainer=trainer, options=options or {})
    return replace(base, save=save or base.save)


CONFIGURATIONS = {
    "inside a window": recipe(loops.Measured, save=AT_VALIDATION_END, accumulate_grad_batches=3, val_check_interval=2),
    "own streams": recipe(loops.HoldsGenerators, options={"per_rank_streams": True}),
    "buffers": recipe(loops.Queue, weighted),
    "stream": recipe(train=lambda: data.DataLoader(StatefulStream(), BATCH)),
    "plateau": recipe(partial(loops.Scheduled, loops.plateau, monitor="val")),
    "manual": recipe(loops.Manual),
    "sparse": recipe(loops.Sparse),
    "bf16": recipe(precision="bf16-true"),
}


def with_strategy(chosen, strategy, devices=3):
    return replace(chosen, trainer=chosen.trainer | {"strategy": strategy, "devices": devices})


def on_nodes(chosen, strategy):
    """For three processes that run `as_a_node`."""
    return with_strategy(replace(chosen, trainer=chosen.trainer | {"accelerator": "cuda", "num_nodes": 3}), strategy, 1)


def resumes(root, name, strategy, devices=3):
    assert_resumes(root, with_strategy(CONFIGURATIONS[name], strategy, devices), every=3)


if __name__ == "__main__":
    for configuration in list(CONFIGURATIONS)[:: int(sys.argv[2])]:
        resumes(Path(sys.argv[1], configuration), configuration, "det_horovod", 1)
    print("all resumed")
