"""MONAI's random transforms, each of which holds a generator."""

import monai
import pytest
import torch
from monai.transforms import Compose, RandGaussianNoised, RandShiftIntensityd
from torch.utils.data import DataLoader

from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy, layouts
from tests.libraries.program import BATCH, Persistent, Program, rows

pytestmark = pytest.mark.libraries


class Unseeded(Program):
    seeds_itself, loader_class = False, DataLoader

    def transform(self):
        return Compose([RandGaussianNoised("image", prob=0.8), RandShiftIntensityd("image", 0.5, prob=0.5)])

    def loader(self):
        dataset = monai.data.Dataset([{"number": row[:1], "image": row[None, 1:]} for row in rows()], self.transform())
        return self.loader_class(dataset, batch_size=BATCH, shuffle=True, **self.worker_options)

    def rows_of(self, batch):
        return torch.cat([batch["number"], batch["image"].as_tensor()[:, 0]], 1)


class UnseededAlone(Unseeded):
    """Outside a `Compose`, a transform draws on a generator of its class."""

    def transform(self):
        return RandGaussianNoised("image", prob=0.8)


class Seeded(Unseeded):
    def transform(self):
        return super().transform().set_random_state(seed=3)


class InItsLoader(Unseeded):
    """MONAI's loader seeds the transforms from torch's generator."""

    loader_class = monai.data.DataLoader


class SetsDeterminism(InItsLoader):
    is_handed_to_fit = True

    def transform(self):
        monai.utils.set_determinism(seed=3)
        return super().transform()


class SetsDeterminismPersistent(Persistent, SetsDeterminism):
    pass


@layouts(Seeded, InItsLoader, on_one_rank=[SetsDeterminism, SetsDeterminismPersistent])
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_unseeded_transforms_still_resume(tmp_path, workers):
    assert_unharmed_and_exact(tmp_path, Unseeded, 1, workers, may_warn=True)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("program", [Unseeded, UnseededAlone])
def test_a_missing_seed_is_named(tmp_path, program, workers):
    assert_warns_of_entropy(tmp_path, program, workers, "seed=")
