"""lhotse's samplers, which give whole batches of cuts and share them out to the ranks themselves."""

import pytest
from lhotse import CutSet, MonoCut
from lhotse.dataset import (
    BucketingSampler,
    DynamicBucketingSampler,
    DynamicCutSampler,
    IterableDatasetWrapper,
    SimpleCutSampler,
    make_worker_init_fn,
)
from torch.utils.data import DataLoader, Dataset

from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy, layouts
from tests.libraries.program import BATCH, SAMPLES, Persistent, Program, rows

pytestmark = pytest.mark.libraries


class Features(Dataset):
    def __getitem__(self, cuts):
        return rows(int(cut.id.partition("_")[0]) for cut in cuts)  # a cut that fills a last batch has a suffix


class Simple(Program):
    splits_itself, seed = True, 3

    @staticmethod
    def write(folder):
        cuts = (MonoCut(str(number), start=0, duration=1 + number % 4, channel=0) for number in range(SAMPLES))
        CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")

    def cuts(self):
        return CutSet.from_jsonl_lazy(self.folder / "cuts.jsonl")

    def sampler(self):
        return SimpleCutSampler(self.cuts().to_eager(), max_cuts=BATCH, shuffle=True, seed=self.seed)

    def loader(self):
        return DataLoader(Features(), sampler=self.sampler(), batch_size=None, **self.worker_options)


class Bucketing(Simple):
    covers_all = False

    def sampler(self):
        return BucketingSampler(self.cuts().to_eager(), num_buckets=2, max_duration=10, shuffle=True, seed=self.seed)


class Dynamic(Simple):
    def sampler(self):
        return DynamicCutSampler(self.cuts(), max_cuts=BATCH, shuffle=True, shuffle_buffer_size=16, seed=self.seed)


class DynamicBucketing(Simple):
    covers_all = False

    def sampler(self):
        return DynamicBucketingSampler(
            self.cuts(), max_duration=10, num_buckets=2, buffer_size=24, shuffle=True, seed=self.seed
        )


class DynamicBucketingPersistent(Persistent, DynamicBucketing):
    pass


class InTheWorkers(Simple):
    """An endless sampler inside the dataset, with a seed for each rank and worker, as for Lhotse Shar."""

    covers_all, batches_an_epoch = False, 6

    def loader(self):
        seed = "randomized" if self.workers else self.global_rank
        sampler = DynamicCutSampler(
            self.cuts().repeat(), max_cuts=BATCH, shuffle=True, shuffle_buffer_size=16, rank=0, world_size=1, seed=seed
        )
        start = make_worker_init_fn(rank=self.global_rank, world_size=self.trainer.world_size, seed=self.seed)
        dataset = IterableDatasetWrapper(Features(), sampler)
        return DataLoader(dataset, batch_size=None, worker_init_fn=start, **self.worker_options)


class UnseededSampler(DynamicBucketing):
    seed = "trng"


class UnseededMix(Dynamic):
    def cuts(self):
        return CutSet.mux(super().cuts(), super().cuts(), seed="trng")


@layouts(Simple, DynamicBucketing, InTheWorkers, on_one_rank=[Bucketing, Dynamic, DynamicBucketingPersistent])
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("program", [UnseededSampler, UnseededMix])
def test_a_seed_from_entropy_is_named(tmp_path, program, workers):
    assert_warns_of_entropy(tmp_path, program, workers, "seed=")
