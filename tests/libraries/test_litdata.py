"""litdata's datasets, in its own loader."""

import litdata
import pytest
import torch
from litdata.streaming import Cache

from tests.libraries.checker import assert_unharmed_and_exact, layouts
from tests.libraries.program import BATCH, SAMPLES, Persistent, Program, rows

pytestmark = pytest.mark.libraries
PARTS = {"all": range(SAMPLES), "small": range(SAMPLES // 3), "large": range(SAMPLES // 3, SAMPLES)}


class Single(Program):
    @staticmethod
    def write(folder):
        for name, numbers in PARTS.items():
            (folder / name).mkdir()
            cache = Cache(str(folder / name), chunk_size=6)
            for index, row in enumerate(rows(numbers)):
                cache[index] = {"row": row.clone()}
            cache.done()
            cache.merge()

    def part(self, name):
        return litdata.StreamingDataset(str(self.folder / name), shuffle=True)

    def dataset(self):
        return self.part("all")

    def loader(self):
        return litdata.StreamingDataLoader(self.dataset(), batch_size=BATCH, **self.worker_options)

    def rows_of(self, batch):
        return batch["row"]


class SinglePersistent(Persistent, Single):
    pass


class Combined(Single):
    def dataset(self):
        return litdata.CombinedStreamingDataset([self.part("small"), self.part("large")], seed=3)


class Parallel(Single):
    def dataset(self):
        return litdata.ParallelStreamingDataset([self.part("all"), self.part("all")])

    def rows_of(self, batch):
        first, second = (part["row"] for part in batch)
        return torch.cat([first[:, :-1], second[:, :1]], 1)


class ParallelCycling(Parallel):
    """Each epoch goes on where the one before ended, and the shorter dataset starts again on the way."""

    covers_all = False

    def dataset(self):
        return litdata.ParallelStreamingDataset([self.part("all"), self.part("small")], length=48)


class RestoresItsLoader:
    """The script saves the loader's state and loads it, as litdata's manual shows."""

    loader_state = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["loader"] = self.trainer.train_dataloader.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.loader_state = checkpoint["loader"]

    def loader(self):
        loader = super().loader()
        if self.loader_state:
            loader.load_state_dict(self.loader_state)
        return loader


class SingleRestored(RestoresItsLoader, Single):
    pass


class CombinedRestored(RestoresItsLoader, Combined):
    pass


class ParallelRestored(RestoresItsLoader, Parallel):
    pass


@layouts(
    Single,
    Combined,
    Parallel,
    SingleRestored,
    CombinedRestored,
    ParallelRestored,
    on_one_rank=[SinglePersistent, ParallelCycling],
)
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)
