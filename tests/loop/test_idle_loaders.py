"""A validation outside `loop.validation()`, on a loader whose workers start only once."""

import torch
from torch.utils.data import DataLoader

from tests.loop.script import Script, assert_resumes


class ValidatesAfterEachEpoch(Script):
    def set_up(self):
        self.held_out = DataLoader(torch.zeros(4, 3), 2, num_workers=1, persistent_workers=True)

    def after_epoch(self, epoch):
        list(self.held_out)


def test_persistent_workers_draw_their_seed_once(tmp_path):
    assert_resumes(ValidatesAfterEachEpoch, tmp_path, ("step 1", "epoch 0", "step 5"))


class ValidatesAtTheTop(ValidatesAfterEachEpoch):
    def train(self, loop):
        for step in loop.steps(4):
            list(self.held_out)
            self.save(f"step {step}")
            self.step(torch.randn(4, 3))


def test_a_first_validation_that_is_run_again_draws_again(tmp_path):
    assert_resumes(ValidatesAtTheTop, tmp_path, ("step 0", "step 1"))
