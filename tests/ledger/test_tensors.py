"""The lists of tensors are planned once, and must still follow whatever a step replaces."""

import weakref

import torch
from torch import nn

from lightning_det.ledger.tensors import Tensors
from lightning_det.state.extra_tensors import by_place


def test_each_replacement_is_noticed():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    tensors = Tensors(model, lambda: [optimizer])

    def listed(kind, name):
        return by_place(tensors.state()).get((kind, name))

    assert listed("optimizer", "0.bias.exp_avg") is None
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    state = optimizer.state[model[0].bias]
    assert listed("optimizer", "0.bias.exp_avg") is state["exp_avg"]
    state["exp_avg"], state["added"] = torch.ones(2), torch.ones(2)
    assert listed("optimizer", "0.bias.exp_avg") is state["exp_avg"]
    assert listed("optimizer", "0.bias.added") is state["added"]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state[model[0].bias]["added"] = loaded = torch.ones(2)
    assert listed("optimizer", "0.bias.added") is loaded
    replaced, model[1].running_mean = weakref.ref(model[1].running_mean), torch.ones(2)
    assert replaced() is None
    assert listed("buffer", "1.running_mean") is model[1].running_mean
    model[0].register_buffer("new", model[1].running_mean)
    assert listed("buffer", "0.new") is listed("buffer", "1.running_mean") is not None
    model[0] = nn.Linear(2, 2)
    assert listed("param", "0.weight") is model[0].weight
