"""A model that is built from a set has its layers in another order in the process that resumes."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_det import DivergenceError
from lightning_det.ledger.order import Order, keys_of
from tests.loop.script import Script
from tests.support.data import WIDTH
from tests.support.faults import edit_checkpoint
from tests.support.model import rows_of, sha
from tests.support.namespace import pl
from tests.support.runs import Recipe, train

NAMES = ("depth", "edges", "normals")
OTHER = ("normals", "depth", "edges")
RATES = {"depth": 0.01, "edges": 0.02, "normals": 0.04}


class Heads(nn.ModuleDict):
    def __init__(self, names, width):
        made = {name: nn.Sequential(nn.Linear(width, 3), nn.BatchNorm1d(3)) for name in NAMES}
        made["normals"].append(nn.Linear(3, 3))
        super().__init__({name: made[name] for name in names})

    def forward(self, rows):
        return self["depth"](rows).sin() + 5 * self["edges"](rows).abs() * self["normals"](rows)


def groups_of(heads, names):
    return [{"params": heads[name].parameters(), "lr": RATES[name], "weight_decay": RATES[name]} for name in names]


class Tasks(pl.LightningModule):
    def __init__(self, names, optimized=None, *, grouped=False, tied=False):
        super().__init__()
        self.heads = Heads(names, WIDTH)
        self.optimized = optimized or names
        self.grouped = grouped
        self.journal = []
        if tied:
            self.heads["edges"][0].weight = self.heads["depth"][0].weight

    def training_step(self, batch):
        return self.heads(rows_of(batch)).square().mean()

    def configure_optimizers(self):
        listed = dict.fromkeys(item for name in self.optimized for item in self.heads[name].parameters())
        optimizer = torch.optim.Adam(groups_of(self.heads, self.optimized) if self.grouped else list(listed), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def recipe(names, model=Tasks, **options):
    return Recipe(partial(model, names, **options), trainer={"max_epochs": 2, "gradient_clip_val": 0.1})


@pytest.mark.parametrize("options", [{}, {"optimized": NAMES}, {"grouped": True}, {"tied": True}], ids=str)
def test_a_chain_of_resumes_in_other_orders(tmp_path, options):
    whole = train(tmp_path, recipe(NAMES, **options))
    source = whole.checkpoints[1]
    for number, names in enumerate([OTHER, NAMES[::-1], NAMES]):
        resumed = train(tmp_path, recipe(names, **options), f"resumed{number}", source)
        assert resumed.report.status == "verified"
        assert sha(resumed.model.state_dict()) == sha(whole.model.state_dict())
        assert tuple(resumed.model.heads) == names
        source = resumed.checkpoints[0]
    assert sha(resumed.trainer.optimizers[0].state_dict()) == sha(whole.trainer.optimizers[0].state_dict())


def test_a_stopped_run_is_extended_in_another_order(tmp_path):
    whole = train(tmp_path, recipe(NAMES, grouped=True))
    stopped = train(tmp_path, recipe(NAMES, grouped=True), "stopped", max_steps=3)
    stopped.trainer.save_checkpoint(tmp_path / "end.ckpt")
    resumed = train(tmp_path, recipe(OTHER, grouped=True), "resumed", tmp_path / "end.ckpt")
    assert (resumed.report.status, resumed.weights) == ("restored", whole.weights)


def test_without_the_saved_order_the_resume_differs(tmp_path):
    def remove_order(saved):
        saved["lightning_det"]["components"].remove("order")
        del saved["lightning_det"]["ranks"][0]["now"]["order"]

    source = edit_checkpoint(train(tmp_path, recipe(NAMES)).checkpoints[1], remove_order)
    assert train(tmp_path, recipe(NAMES), "same", source).report.status == "verified"
    with pytest.raises(DivergenceError):
        train(tmp_path, recipe(OTHER), "other", source)


class Renamed(Tasks):
    def __init__(self, names):
        super().__init__(names)
        self.branches = self._modules.pop("heads")
        vars(self)["heads"] = self.branches

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {name.replace("heads", "branches"): value for name, value in weights}


def test_renamed_parameters_get_their_state_by_position(tmp_path):
    whole = train(tmp_path, recipe(NAMES))
    renamed = recipe(NAMES, Renamed)
    renamed.options = {"branch": "renamed"}
    with pytest.warns(UserWarning, match="no later step to check"):
        resumed = train(tmp_path, renamed, "resumed", whole.checkpoints[1])
    assert sha(list(resumed.model.parameters())) == sha(list(whole.model.parameters()))


class Loop(Script):
    names, epochs, saves = NAMES, 2, ("step 2",)

    def set_up(self):
        self.model = Heads(self.names, 3)
        self.optimizer = torch.optim.Adam(self.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)

    def parameters(self):
        return self.model.parameters()


class GroupedLoop(Loop):
    def parameters(self):
        return groups_of(self.model, self.names)


class LoadsByName(Loop):
    def read(self, path):
        super().read(path)
        saved_order = [item for name in NAMES for item in self.model[name].parameters()]
        states = [self.optimizer.state[item] for item in self.parameters()]
        self.optimizer.state.update(zip(saved_order, states, strict=True))


@pytest.mark.parametrize("kind", [Loop, GroupedLoop, LoadsByName])
def test_a_loop_in_another_order(tmp_path, kind):
    whole = kind(tmp_path).run()
    resumed = type("Swapped", (kind,), {"names": ("edges", "depth", "normals")})(tmp_path).run("step 2")
    assert resumed.report.status == "verified"
    assert sha(resumed.model.state_dict()) == sha(whole.model.state_dict())


def test_unknown_names_stay_where_they_are():
    assert Order(keys_of("abc")).positions(["c", "new", "a", "b"]) == [2, 1, 3, 0]
