"""An endless iterator over a map-style loader keeps its meaning, and resumes without reading the earlier epochs."""

import itertools

import pytest
import torch
from lightning_fabric import Fabric
from torch.utils.data import DataLoader, DistributedSampler

from tests.loop.script import Rows, Script, assert_resumes
from tests.support import data, runs

READS = []
ROWS = 8


class Counted(Rows):
    def __getitem__(self, number):
        READS.append(number)
        return super().__getitem__(number)


def shuffled(**options):
    return DataLoader(Counted(ROWS), 2, shuffle=True, **options)


def distributed():
    return DataLoader(rows := Counted(ROWS), 2, sampler=DistributedSampler(rows, 1, 0))


def for_ever(loader):
    while True:
        yield from loader


def over_a_global(loader):
    globals()["LOADER"] = loader

    def batches():
        while True:
            yield from globals()["LOADER"]

    return batches()


def setting_epochs(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


class Restarting:
    """An object that starts its loader again and counts its epochs, as LitGPT has one."""

    def __init__(self, loader):
        self.loader = loader
        self.epoch = 0
        self._iterator = None

    def __iter__(self):
        return self

    def __next__(self):
        if self._iterator is None:
            self._iterator = iter(self.loader)
        if (batch := next(self._iterator, None)) is None:
            self._iterator = iter(self.loader)
            self.epoch += 1
            batch = next(self._iterator)
        return batch


def filtering(loader):
    while True:
        yield from (batch for batch in loader if batch[0, 0] != 3)


def mixing(loader):
    mean = 0
    for batch in for_ever(loader):
        mean = (mean + batch) / 2
        yield mean


def counting_values(loader):
    """It hands each batch on as it is, until their sum has reached a limit."""
    total = 0.0
    while True:
        for batch in loader:
            total += batch[:, 1].sum().item()
            yield batch if total < 125 else -batch


def collecting(loader):
    """It hands each batch on as it is, and later goes over the first ones again."""
    kept = []
    for _ in range(10):
        for batch in loader:
            kept.append(batch)
            yield batch
    yield from kept


def under_fabric():
    return Fabric(accelerator="cpu", devices=1).setup_dataloaders(distributed(), use_distributed_sampler=False)


class Endless(Script):
    def train(self, loop):
        batches = self.wrap(self.make())
        for batch in loop.batches(batches):
            self.step(batch)
            self.save(f"step {loop.step}")
            if loop.step == 45:
                break
        self.journal.append(("epoch", getattr(batches, "epoch", None)))


class InEpochs(Script):
    def train(self, loop):
        batches = self.wrap(self.make())
        for epoch in loop.epochs(8):
            for batch in loop.batches(batches):
                self.step(batch)
                self.save(f"step {loop.step}")
                if loop.step % 6 == 5:
                    break
            self.save(f"epoch {epoch}")
        self.journal.append(("epoch", getattr(batches, "epoch", None)))


def script(base, wrap, make):
    return type("Case", (base,), {"wrap": staticmethod(wrap), "make": staticmethod(make)})


CASES = {
    "generator": (for_ever, shuffled),
    "global": (over_a_global, lambda: shuffled(generator=torch.Generator().manual_seed(1))),
    "set_epoch": (setting_epochs, distributed),
    "object": (Restarting, shuffled),
    "fabric": (Restarting, under_fabric),
    "islice": (lambda loader: itertools.islice(for_ever(loader), 100), shuffled),
    "itertools": (itertools.cycle, shuffled),
}


@pytest.mark.parametrize(
    ("base", "places"), [(Endless, ("step 1", "step 39", "step 40")), (InEpochs, ("epoch 3", "step 37", "epoch 6"))]
)
@pytest.mark.parametrize("name", CASES)
def test_resumes_from_the_latest_pass(tmp_path, name, base, places):
    kind = script(base, *CASES[name])
    assert_resumes(kind, tmp_path, places)
    READS.clear()
    resumed = kind(tmp_path).run(places[-1])
    assert len(READS) <= 2 * len(resumed.journal) + ROWS + 2


@pytest.mark.parametrize("name", CASES)
def test_passes_repeat_or_differ_as_without_the_loop(tmp_path, name):
    kind = script(Endless, *CASES[name])
    both = kind(tmp_path).run_without_loop(), type("Unsaved", (kind,), {"saves": ()})(tmp_path).run()
    for run in both:
        passes = {str([batch for _, batch in run.journal[at : at + 4]]) for at in range(0, 44, 4)}
        assert len(passes) == (1 if name == "itertools" else 11)
    assert both[0].journal[-1] == both[1].journal[-1]


def test_a_resumed_run_is_resumed_as_fast(tmp_path):
    kind = script(Endless, for_ever, shuffled)
    whole = type("Whole", (kind,), {"saves": ["step 21"]})(tmp_path).run()
    second = kind(tmp_path)
    second.save = lambda place: place in ("step 22", "step 41") and second.write(tmp_path / place)
    second.run("step 21")
    for place in ("step 22", "step 41"):
        READS.clear()
        third = kind(tmp_path).run(place)
        assert (third.weights, third.report.status) == (whole.weights, "verified")
        assert len(READS) <= 2 * len(third.journal) + ROWS + 2


def test_a_trainer_which_reads_ahead_is_never_given_a_stand_in(tmp_path):
    limits = {"max_steps": 11, "max_epochs": -1}
    runs.assert_resumes(tmp_path, runs.Recipe(train=lambda: for_ever(data.shuffled(3 * data.BATCH)), trainer=limits))


@pytest.mark.parametrize("persistent", [False, True])
def test_resumes_with_workers(tmp_path, persistent):
    kind = script(Endless, for_ever, lambda: shuffled(num_workers=1, persistent_workers=persistent))
    assert_resumes(kind, tmp_path, ("step 41",))


@pytest.mark.parametrize("wrap", [filtering, mixing, counting_values, collecting])
def test_an_iterator_that_does_more_than_hand_on_is_read_from_its_start(tmp_path, wrap):
    kind = script(Endless, wrap, shuffled)
    assert_resumes(kind, tmp_path, ("step 37",))
    READS.clear()
    kind(tmp_path).run("step 37")
    assert len(READS) >= 2 * 40
