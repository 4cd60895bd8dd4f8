"""Accelerate's own ways to resume a loader, beside the loop's."""

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from tests.loop.frameworks import WithAccelerate, assert_survives_a_kill, world_size
from tests.loop.script import Rows, Stream, assert_resumes


class Stateful(WithAccelerate):
    def make_accelerator(self):
        configuration = DataLoaderConfiguration(use_stateful_dataloader=True)
        return Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=configuration)


class Skips(WithAccelerate):
    """As Accelerate's manual shows: the script works out where it stands, and skips the batches that it has had."""

    def train(self, loop):
        first_epoch, done = divmod(loop.step, 4)
        for epoch in loop.epochs(3):
            is_resumed = loop.step and epoch == first_epoch
            loader = self.accelerator.skip_first_batches(self.loader, done) if is_resumed else self.loader
            for batch in loop.batches(loader):
                self.step(batch)
                self.save(f"step {loop.step}")
            self.after_epoch(epoch)
            self.save(f"epoch {epoch}")


class SkipsInAStream(Skips):
    def make_loader(self):
        return DataLoader(Stream(8 * world_size()), 2)


class SkipsInEachEpoch(WithAccelerate):
    """A skip that the run itself has is a part of the program."""

    def train(self, loop):
        for epoch in loop.epochs(3):
            for batch in loop.batches(self.accelerator.skip_first_batches(self.loader, 1)):
                self.forward(batch).backward()
                self.save(f"step {loop.step}")
            self.save(f"epoch {epoch}")


class SkipsInEachEpochOfAStream(SkipsInEachEpoch):
    make_loader = SkipsInAStream.make_loader


@pytest.mark.parametrize("kind", [Stateful, Skips, SkipsInAStream, SkipsInEachEpoch, SkipsInEachEpochOfAStream])
def test_resumes(tmp_path, kind):
    assert_resumes(kind, tmp_path, ("step 1", "step 3", "epoch 0", "step 5", "step 6"))


@pytest.mark.parametrize("kind", [Skips, SkipsInAStream])
def test_a_run_that_has_skipped_is_resumed_again(tmp_path, kind):
    whole = type("Whole", (kind,), {"saves": ["step 4"]})(tmp_path).run()
    second = kind(tmp_path)
    second.save = lambda place: place in ("step 5", "epoch 1") and second.write(tmp_path / place)
    second.run("step 4")
    for place in ("step 5", "epoch 1"):
        third = kind(tmp_path).run(place)
        assert (third.weights, third.report.status) == (whole.weights, "verified")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Stateful, Skips, SkipsInAStream])
def test_survives_a_kill_on_three_ranks(tmp_path, kind):
    assert_survives_a_kill(kind, tmp_path, 3)


class ValidatesOnAStatefulLoader(Stateful):
    """`load_state` also loads the validation's loader, whose next pass would then make two iterators."""

    def wrap(self):
        super().wrap()
        self.held_out = self.accelerator.prepare(DataLoader(Rows(4), 2))

    def after_epoch(self, epoch):
        list(self.held_out)


def test_a_stateful_loader_of_the_validation_draws_as_in_the_whole_run(tmp_path):
    assert_resumes(ValidatesOnAStatefulLoader, tmp_path, ("step 1", "epoch 0", "step 5"))
