"""A sampler that the script starts from the consumed samples in its checkpoint, as NeMo's scripts do."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.libraries.checker import assert_unharmed_and_exact, layouts
from tests.libraries.program import BATCH, SAMPLES, Program, rows

pytestmark = pytest.mark.libraries


class Continues:
    """The count of consumed samples gives both the epoch's order and the place in it."""

    def __init__(self, consumed, rank, ranks):
        self.consumed, self.rank, self.ranks = consumed, rank, ranks

    def __len__(self):
        return SAMPLES // (BATCH * self.ranks)

    def __iter__(self):
        epoch, done = divmod(self.consumed, SAMPLES)
        order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
        for batches in order[done:].view(-1, self.ranks, BATCH):
            self.consumed += batches.numel()
            yield batches[self.rank].tolist()


class Consumes(Program):
    splits_itself, consumed = True, 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["consumed_samples"] = self.global_step * BATCH * self.trainer.world_size

    def on_load_checkpoint(self, checkpoint):
        self.consumed = checkpoint["consumed_samples"]

    def loader(self):
        sampler = Continues(self.consumed, self.global_rank, self.trainer.world_size)
        return DataLoader(rows(), batch_sampler=sampler, **self.worker_options)


@layouts(Consumes)
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)
