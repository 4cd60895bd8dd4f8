"""`attach` may change which random numbers are drawn, but not how they are shared, nor what is called."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given

from lightning_det import attach
from tests.differential import hugging_face
from tests.differential.effort import looking_at
from tests.differential.generation import DATASETS, programs
from tests.differential.launcher import Launcher
from tests.differential.oracle import BecameEqual, harms
from tests.differential.program import Loader, Program, Randomness

pytestmark = pytest.mark.libraries


@pytest.fixture(scope="module")
def launcher():
    with Launcher(hugging_face.run_rank) as started:
        yield started


def as_the_trainer_allows(program):
    """It has one loader in each stage, no sanity check and no hooks for data. Its samplers give indices, and end."""
    loaders = {
        stage: tuple(replace(each, sampler=each.sampler.partition(" ")[0]) for each in given[:1])
        for stage, given in (("train", program.train), ("val", program.val))
    }
    built = "once" if program.built == "once" else "each fit"
    return replace(program, **loaders, built=built, sanity_check=False, seeding="by hand")


HELD = Randomness("numpy", "held")
EXAMPLES = {
    "shuffled": Program((Loader(sampler="shuffle"),), (Loader(salt=2),), epochs=2, saves=True, model_draws=True),
    "held generators": Program((Loader(randomness=HELD, generator="constant"),), (Loader(randomness=HELD),), epochs=2),
    "workers": Program((Loader(workers=2, persistent=True, sampler="own"),), (Loader(workers=1, salt=2),), epochs=2),
    "later fits": Program((Loader(sampler="own"),), later_fits=("no seed", "same seed"), built="each fit"),
    "stream": Program((Loader("buffers", stateful=True),), (Loader("draws", salt=2),), epochs=3, saves=True),
    "plain iterable": Program((Loader("sorts", HELD, plain=True),), epochs=2, later_fits=("other seed",)),
    "sliced by Accelerate": Program((Loader(sampler="shuffle"),), (Loader(salt=2),), ranks=3, epochs=2),
    "sliced by the stream": Program((Loader("sorts", workers=2),), ranks=2, epochs=2, distributed_sampler=False),
    "seeded by rank": Program((Loader(sampler="own"),), ranks=2, seeds_by_rank=True, model_draws=True),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_program_means_the_same_when_attached(launcher, name):
    assert not harms(launcher, as_the_trainer_allows(EXAMPLES[name]), attach)


@pytest.mark.skipif(not os.environ.get("PROGRAMS"), reason="a search for `make soak`")
@pytest.mark.parametrize("datasets", DATASETS)
def test_so_do_generated_programs(launcher, datasets):
    @looking_at(8, share=1 / len(DATASETS))
    @given(programs(DATASETS[datasets]).map(as_the_trainer_allows))
    def check(program):
        if found := harms(launcher, program, attach):
            raise type(found[0])(f"{found[0]}\n{program!r}")

    check()


def seeding_each_step(trainer):
    stock = trainer.training_step
    trainer.training_step = lambda *arguments: (torch.manual_seed(0), stock(*arguments))[1]


def test_a_harm_is_found(launcher):
    found = harms(launcher, Program(model_draws=True, seeding="by hand"), seeding_each_step)
    assert BecameEqual in map(type, found)
