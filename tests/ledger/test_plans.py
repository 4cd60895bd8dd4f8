"""A step reruns the plans of the step before it. After any change, they must give what new plans would."""

import pytest
import torch
from torch import nn

from lightning_det.ledger.ignored import Ignored
from lightning_det.ledger.recorder import Recorder
from lightning_det.ledger.tensors import Tensors, parameters_of


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4)).to(device)
        self.model.unused = nn.Parameter(torch.ones(4, device=device))
        self.model.frozen = nn.Parameter(torch.ones(4, device=device), requires_grad=False)
        self.optimizers = [torch.optim.Adam([item for item in self.model.parameters() if item.requires_grad])]
        self.batch = {"rows": torch.randn(4, 4, device=device), "labels": torch.arange(4, device=device)}
        self.loss = self.model(self.batch["rows"]).square().sum()
        self.loss.backward()
        self.optimizers[0].step()
        self.weight = self.model[0].weight
        self.state = self.optimizers[0].state[self.weight]
        self.group = self.optimizers[0].param_groups[0]
        self.group["schedule"] = [1, 2]

    def recorder(self):
        tensors = Tensors(self.model, lambda: self.optimizers)
        return Recorder(tensors, lambda: ((), []), dict, lambda buffers: (), Ignored(()), print)

    def step(self, recorder):
        recorder.begin_step()
        recorder.take_batch(self.batch)
        recorder.take_loss(self.loss)
        for optimizer in self.optimizers:
            recorder.take_gradients(parameters_of(optimizer))
        return recorder.end_step().digests()

    def new(self):
        return nn.Parameter(torch.randn(4, device=self.weight.device))


def set_data(tensor, change):
    tensor.data = change(tensor.data)


def move_state(run):
    run.optimizers[0].state[run.model.unused] = run.optimizers[0].state.pop(run.model[2].bias)


# Each change, with the kind that must show it.
CHANGES = {
    "replaced parameter": ("param", lambda run: setattr(run.model, "frozen", run.new())),
    "parameter in a module that had none": ("param", lambda run: setattr(run.model[1], "gain", run.new())),
    "removed parameter": ("param", lambda run: delattr(run.model, "frozen")),
    "child of a module that had none": ("param", lambda run: setattr(run.model[1], "child", nn.Linear(1, 1))),
    "other data": ("param", lambda run: set_data(run.weight, lambda data: data + 1)),
    "data changed in place": ("param", lambda run: run.weight.data.add_(1)),
    "transposed data": ("param", lambda run: set_data(run.weight, torch.t)),
    "resized data": ("param", lambda run: set_data(run.weight, lambda data: data[:2])),
    "converted data": ("param", lambda run: set_data(run.weight, torch.Tensor.double)),
    "reinterpreted data": ("param", lambda run: set_data(run.model.frozen, lambda data: data.view(torch.int32))),
    "data on the host": ("param", lambda run: set_data(run.model.frozen, lambda data: data.cpu() + 1)),
    "freed data": ("param", lambda run: run.weight.untyped_storage().resize_(0)),
    "new gradient": ("grad", lambda run: setattr(run.model.unused, "grad", run.new().detach())),
    "vanished gradient": ("grad", lambda run: setattr(run.weight, "grad", None)),
    "replaced gradient": ("grad", lambda run: setattr(run.weight, "grad", run.weight.grad + 1)),
    "sparse gradient": ("grad", lambda run: setattr(run.weight, "grad", run.weight.grad.to_sparse())),
    "replaced buffer": ("buffer", lambda run: setattr(run.model[2], "running_mean", run.new().detach())),
    "buffer resized in place": ("buffer", lambda run: run.model[2].running_mean.resize_(2)),
    "buffer in a module that had none": ("buffer", lambda run: run.model[1].register_buffer("new", torch.ones(1))),
    "state of another parameter": ("optimizer", lambda run: run.optimizers[0].state[run.model.unused].update(n=1)),
    "state under a new key": ("optimizer", lambda run: run.state.update(new=run.new())),
    "state under another key": ("optimizer", lambda run: run.state.update(other=run.state.pop("exp_avg_sq"))),
    "replaced state": ("optimizer", lambda run: run.state.update(exp_avg=run.state["exp_avg"] + 1)),
    "replaced table of state": ("optimizer", lambda run: run.optimizers[0].state.update({run.weight: {}})),
    "state given to another parameter": ("optimizer", move_state),
    "one step count": ("optimizer", lambda run: run.state["step"].add_(1)),
    "new group": ("param", lambda run: run.optimizers[0].add_param_group({"params": [run.new()]})),
    "new group's rate": ("lr", lambda run: run.optimizers[0].add_param_group({"params": [run.model.frozen]})),
    "new optimizer": ("grad", lambda run: run.optimizers.append(torch.optim.SGD([run.new()]))),
    "rate": ("lr", lambda run: run.group.update(lr=0.5)),
    "rate as a tensor": ("lr", lambda run: run.group.update(lr=torch.tensor(run.group["lr"]))),
    "equal setting of another type": ("hyperparameter", lambda run: run.group.update(weight_decay=0.0)),
    "setting changed in place": ("hyperparameter", lambda run: run.group["schedule"].append(3)),
    "new setting": ("hyperparameter", lambda run: run.group.update(new=None)),
    "renamed field": ("batch", lambda run: run.batch.update(targets=run.batch.pop("labels"))),
    "field that is no tensor": ("batch", lambda run: run.batch.update(labels=[1, 2])),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_used_plan_sees_each_change(device, name):
    kind, change = CHANGES[name]
    run = Training(device)
    recorder = run.recorder()
    before = run.step(recorder)
    assert run.step(recorder) == before
    change(run)
    after = run.step(recorder)
    assert after[kind] != before[kind]
    assert after == run.step(run.recorder())


def test_a_rate_that_is_a_tensor_is_read_in_each_step():
    run = Training("cpu")
    run.group["lr"] = torch.tensor(0.1)
    recorder = run.recorder()
    before = run.step(recorder)
    run.group["lr"].mul_(2)
    assert run.step(recorder)["lr"] != before["lr"]
