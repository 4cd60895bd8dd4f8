"""torchdata's `StatefulDataLoader` and its nodes."""

import pytest
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.libraries.checker import assert_unharmed_and_exact, layouts
from tests.libraries.program import BATCH, SAMPLES, Persistent, Program, rows
from tests.support.data import Rows

pytestmark = pytest.mark.libraries


class MapStyle(Program):
    seeds_itself, is_handed_to_fit = False, True

    def loader(self):
        return StatefulDataLoader(Rows(SAMPLES), BATCH, shuffle=True, **self.worker_options)

    def rows_of(self, batch):
        return batch[:, :-1]


class MapStylePersistent(Persistent, MapStyle):
    pass


class Counted(IterableDataset):
    """Keeps its position, but not that of the generators which its noise comes from."""

    def __init__(self, rank, ranks):
        self.numbers, self.position, self.rows = range(SAMPLES)[rank::ranks], 0, Rows(SAMPLES)

    def __iter__(self):
        worker = get_worker_info()
        share = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        for number in share[self.position :]:
            self.position += 1
            yield self.rows[number]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Stream(MapStyle):
    seeds_itself, is_handed_to_fit = True, False

    def loader(self):
        return StatefulDataLoader(Counted(self.global_rank, self.trainer.world_size), BATCH, **self.worker_options)


class Nodes(Program):
    """The manual's replacement for a `DataLoader`. Its workers are threads."""

    method = "thread"

    def indices(self):
        sampler = DistributedSampler(range(SAMPLES), self.trainer.world_size, self.global_rank, seed=3)
        return nodes.SamplerWrapper(sampler)

    def loader(self):
        node = nodes.Batcher(self.indices(), BATCH)
        if self.workers:
            node = nodes.ParallelMapper(node, rows, self.workers, method=self.method, multiprocessing_context="fork")
            return nodes.Loader(nodes.Prefetcher(node, prefetch_factor=2))
        return nodes.Loader(nodes.Mapper(node, rows))


class NodesInProcesses(Persistent, Nodes):
    method = "process"


class WeightedNodes(Nodes):
    covers_all, batches_an_epoch = False, 6

    def indices(self):
        sources = {"low": range(SAMPLES), "high": range(SAMPLES, 2 * SAMPLES)}
        sources = {name: nodes.IterableWrapper(numbers) for name, numbers in sources.items()}
        return nodes.MultiNodeWeightedSampler(sources, {"low": 0.7, "high": 0.3}, seed=3)


@layouts(MapStyle, Stream, Nodes, on_one_rank=[MapStylePersistent, NodesInProcesses, WeightedNodes])
def test_keeps_its_meaning_and_resumes(tmp_path, program, ranks, workers):
    assert_unharmed_and_exact(tmp_path, program, ranks, workers)
