"""Hugging Face `datasets`."""

import json

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.libraries.checker import assert_unharmed_and_exact, assert_warns_of_entropy, layouts
from tests.libraries.program import BATCH, SAMPLES, SHARDS, Persistent, Program, row, rows, shard

pytestmark = pytest.mark.libraries


def table(numbers=range(SAMPLES)):
    return datasets.Dataset.from_dict({"row": rows(numbers).tolist()})


class MapStyle(Program):
    seeds_itself, is_handed_to_fit = False, True

    def loader(self):
        return DataLoader(table().shuffle(seed=3).with_format("torch"), BATCH, shuffle=True, **self.worker_options)

    def rows_of(self, batch):
        return batch["row"]


class Streaming(Program):
    """Local files, in their order, split between the ranks by shard."""

    loader_class = DataLoader

    @staticmethod
    def write(folder):
        for index in range(SHARDS):
            (folder / f"{index}.jsonl").write_text("".join(f"{json.dumps({'row': row(n)})}\n" for n in shard(index)))

    def stream(self):
        files, cache = sorted(map(str, self.folder.glob("*.jsonl"))), str(self.folder / "cache")
        return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=cache)

    def loader(self):
        stream = split_dataset_by_node(self.stream(), self.global_rank, self.trainer.world_size)
        return self.loader_class(stream.with_format("torch"), BATCH, **self.worker_options)

    def rows_of(self, batch):
        return batch["row"]


class Shuffled(Streaming):
    """Without `set_epoch`, each epoch has the same order."""

    seed = 3

    def stream(self):
        # The buffer reads several shards at once by default, which would leave a single one to share out.
        return table().to_iterable_dataset(SHARDS).shuffle(seed=self.seed, buffer_size=8, max_buffer_input_shards=1)


class SetsEpoch(Shuffled):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


class SetsEpochPersistent(Persistent, SetsEpoch):
    pass


class SplitBySample(SetsEpoch):
    """The shards do not divide by three, so each rank shuffles alike and keeps every third sample."""

    def stream(self):
        return table().to_iterable_dataset(2).shuffle(seed=3, buffer_size=8)


class Interleaved(SetsEpoch):
    covers_all, batches_an_epoch = False, 5

    def stream(self):
        parts = [table(range(first, first + SAMPLES)).to_iterable_dataset(SHARDS) for first in (0, SAMPLES)]
        return datasets.interleave_datasets(parts, probabilities=[0.7, 0.3], seed=self.seed)


class InStatefulLoader(SetsEpoch):
    """The manual's way to resume, which on its own forgets the shuffle buffer."""

    loader_class = StatefulDataLoader


class UnseededShuffle(Shuffled):
    seed = None


class UnseededInterleave(Interleaved):
    seed = None


@layouts(
    MapStyle,
    Streaming,
    Shuffled,
    SetsEpoch,
    SetsEpochPersistent,
    SplitBySample,
    Interleaved,
    on_one_rank=[InStatefulLoader],
)
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("program", [UnseededShuffle, UnseededInterleave])
def test_a_missing_seed_is_named(tmp_path, program, workers):
    assert_warns_of_entropy(tmp_path, program, workers, "seed=")
