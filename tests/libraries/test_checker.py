"""Negative controls: the checker fails on each kind of fault that it is there to find."""

import os
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_det import Deterministic
from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy
from tests.libraries.program import BATCH, SAMPLES, Program, rows

pytestmark = pytest.mark.libraries


class Sound(Program):
    def numbers(self):
        return range(SAMPLES)

    def loader(self):
        return DataLoader(rows(self.numbers()), BATCH)

    @property
    def callback(self):
        return next((each for each in self.trainer.callbacks if isinstance(each, Deterministic)), None)


class LosesSamples(Sound):
    def numbers(self):
        return range(SAMPLES - BATCH)


class ReorderedByTheCallback(Sound):
    def numbers(self):
        return range(SAMPLES)[:: -1 if self.callback else 1]


class RepeatsItsOrderUnderTheCallback(Sound):
    seeds_itself = False

    def loader(self):
        return DataLoader(rows(), BATCH, shuffle=not self.callback)


class ResumesOnOtherSamples(Sound):
    def numbers(self):
        return range(SAMPLES)[:: -1 if self.trainer.ckpt_path else 1]


class ResumesToOtherWeights(Sound):
    def on_train_end(self):
        if self.trainer.ckpt_path and self.global_rank == self.trainer.world_size - 1:
            with torch.no_grad():
                self.net[0].bias.nextafter_(torch.tensor(9.0))


class LosesItsLedger(Sound):
    def on_load_checkpoint(self, checkpoint):
        for part in self.folder.parent.rglob("*.ledger"):
            os.truncate(part, 0)


class WarnsLate(Sound):
    def on_train_end(self):
        warnings.warn("lightning_det: pass seed=", stacklevel=1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_sound_program_passes(tmp_path, ranks):
    assert_unharmed_and_exact(tmp_path, Sound, ranks, 0)


@pytest.mark.parametrize(
    ("program", "ranks", "finding"),
    [
        (LosesSamples, 1, "loses or repeats samples"),
        (ReorderedByTheCallback, 1, "changes how the samples are shared"),
        (RepeatsItsOrderUnderTheCallback, 1, "changes how the samples are shared"),
        (ResumesOnOtherSamples, 1, "third epoch, rank 0: other samples"),
        (ResumesToOtherWeights, 3, "mid-epoch, rank 2: other weights"),
        (LosesItsLedger, 1, "epoch's end, rank 0: unverifiable"),
        (WarnsLate, 1, "pass seed="),
    ],
)
def test_a_fault_is_found(tmp_path, program, ranks, finding):
    with pytest.raises(AssertionError, match=finding):
        assert_unharmed_and_exact(tmp_path, program, ranks, 0)


@pytest.mark.parametrize(("program", "finding"), [(Sound, "0 warnings name"), (WarnsLate, "after the first step")])
def test_a_missing_or_late_warning_is_found(tmp_path, program, finding):
    with pytest.raises(AssertionError, match=finding):
        assert_warns_of_entropy(tmp_path, program, 0, "seed=")
