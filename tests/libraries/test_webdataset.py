"""webdataset's pipelines, in a `DataLoader` and in its `WebLoader`."""

import pytest
import webdataset as wds
from torch.utils.data import DataLoader

from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy, layouts
from tests.libraries.program import BATCH, SHARDS, Persistent, Program, rows, shard

pytestmark = pytest.mark.libraries


class Shards(Program):
    @staticmethod
    def write(folder):
        for index in range(SHARDS):
            with wds.TarWriter(str(folder / f"{index}.tar")) as archive:
                for row in rows(shard(index)):
                    archive.write({"__key__": f"{row[0]:.0f}", "npy": row.numpy()})

    @property
    def urls(self):
        return f"{self.folder}/{{0..{SHARDS - 1}}}.tar"

    def rows_of(self, batch):
        return batch[0]


class Shuffle(Shards):
    is_handed_to_fit, seed = True, 3

    def loader(self):
        dataset = wds.WebDataset(self.urls, shardshuffle=SHARDS, nodesplitter=wds.split_by_node, seed=5)
        return DataLoader(dataset.shuffle(8, seed=self.seed).decode().to_tuple("npy"), BATCH, **self.worker_options)


class DetShuffle(Shards):
    """Each `detshuffle` counts its passes, in the process that runs it."""

    def dataset(self):
        shards = [wds.SimpleShardList(self.urls), wds.detshuffle(SHARDS), wds.split_by_node, wds.split_by_worker]
        samples = [wds.tarfile_to_samples(), wds.detshuffle(8), wds.decode(), wds.to_tuple("npy")]
        return wds.DataPipeline(*shards, *samples, wds.batched(BATCH))

    def loader(self):
        return DataLoader(self.dataset(), batch_size=None, **self.worker_options)


class DetShufflePersistent(Persistent, DetShuffle):
    pass


class InWebLoader(DetShuffle):
    """Mixes the workers' samples once more, in the main process."""

    seed = 3

    def loader(self):
        loader = wds.WebLoader(self.dataset(), batch_size=None, **self.worker_options)
        return loader.unbatched().shuffle(8, seed=self.seed).batched(BATCH)


class InWebLoaderPersistent(Persistent, InWebLoader):
    pass


class Resampled(Shards):
    """Endless, and cut into epochs by the loader."""

    covers_all = False

    def dataset(self):
        shards = wds.ResampledShards(self.urls, deterministic=True)
        return wds.DataPipeline(
            shards, wds.tarfile_to_samples(), wds.detshuffle(8), wds.decode(), wds.to_tuple("npy"), wds.batched(BATCH)
        )

    def loader(self):
        return wds.WebLoader(self.dataset(), batch_size=None, **self.worker_options).with_epoch(6)


class ResampledPersistent(Persistent, Resampled):
    pass


class UnseededShuffle(Shuffle):
    seed = None


class UnseededInWebLoader(InWebLoader):
    seed = None


class UnseededResampled(Resampled):
    """`WebDataset` does not pass its seed on to the resampling."""

    def dataset(self):
        dataset = wds.WebDataset(self.urls, resampled=True, shardshuffle=False, seed=5)
        return dataset.decode().to_tuple("npy").batched(BATCH)


class ShardsShuffledByTheClock(DetShuffle):
    def dataset(self):
        shards = [wds.SimpleShardList(self.urls, seed=True), wds.split_by_worker]
        return wds.DataPipeline(*shards, wds.tarfile_to_samples(), wds.decode(), wds.to_tuple("npy"), wds.batched(4))


@layouts(
    Shuffle,
    DetShuffle,
    DetShufflePersistent,
    InWebLoader,
    Resampled,
    ResampledPersistent,
    on_one_rank=[InWebLoaderPersistent],
)
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("program", "argument"),
    [
        (UnseededShuffle, "seed="),
        (UnseededInWebLoader, "seed="),
        (UnseededResampled, "deterministic=True"),
        (ShardsShuffledByTheClock, "seed="),
    ],
)
def test_a_missing_seed_is_named(tmp_path, program, argument, workers):
    assert_warns_of_entropy(tmp_path, program, workers, argument)
