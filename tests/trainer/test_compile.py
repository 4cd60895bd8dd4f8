"""`torch.compile` sees the same graphs with the callback as without it."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.data import WIDTH, shuffled
from tests.support.namespace import pl
from tests.support.runs import Recipe, prepare


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.journal = torch.nn.Sequential(torch.nn.Linear(WIDTH, 3), torch.nn.Dropout()), []

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Breaks(Automatic):
    def training_step(self, batch):
        hidden = self.net(batch)
        torch._dynamo.graph_break()
        return hidden.square().mean()


def graphs_and_breaks(root, model, options):
    torch.compiler.reset()
    counters.clear()
    run = prepare(root, Recipe(model, save=None, options=options), "run")
    run.trainer.fit(torch.compile(run.model, backend="aot_eager"), shuffled())
    return counters["stats"]["unique_graphs"], counters["graph_break"].total()


@pytest.mark.parametrize("options", [None, {}, {"portable_dropout": True}], ids=["stock", "default", "portable"])
def test_no_graph_break_is_added(tmp_path, options):
    assert graphs_and_breaks(tmp_path, Automatic, options) == (1, 0)


def test_a_break_would_be_counted(tmp_path):
    assert graphs_and_breaks(tmp_path, Breaks, {}) == (2, 1)
