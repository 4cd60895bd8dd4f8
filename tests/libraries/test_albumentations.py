"""albumentations' transforms, which hold a NumPy and a Python generator."""

import albumentations as A
import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset

from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy, layouts
from tests.libraries.program import BATCH, SAMPLES, WIDTH, Persistent, Program

pytestmark = pytest.mark.libraries


class Images(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        image = np.linspace(0, 1, 48, dtype=np.float32).reshape(4, 4, 3)
        return np.array([index, *self.transform(image=image)["image"].flat[: WIDTH - 1]])


class Seeded(Program):
    seeds_itself, is_handed_to_fit, seed = False, True, 3

    def loader(self):
        steps = [A.RandomCrop(3, 3), A.HorizontalFlip(), A.OneOf([A.RandomBrightnessContrast(), A.GaussNoise()], p=0.9)]
        return DataLoader(Images(A.Compose(steps, seed=self.seed)), BATCH, shuffle=True, **self.worker_options)


class SeededPersistent(Persistent, Seeded):
    pass


class Unseeded(Seeded):
    seed = None


@layouts(Seeded, on_one_rank=[SeededPersistent])
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_unseeded_transforms_still_resume(tmp_path, workers):
    assert_unharmed_and_exact(tmp_path, Unseeded, 1, workers, may_warn=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_missing_seed_is_named(tmp_path, workers):
    assert_warns_of_entropy(tmp_path, Unseeded, workers, "seed=")
