"""What a resume that differs is told."""

import pytest
import torch
from torch.nn.utils import prune

from lightning_det import DeterministicLoop, DivergenceError
from lightning_det.cli import main
from tests.loop.script import Script, noise
from tests.support.processes import python


def without(*names):
    class Forgetful(Script):
        def parts(self):
            return {name: part for name, part in super().parts().items() if name not in names}

    return Forgetful


def divergence_of(script, place):
    with pytest.raises(DivergenceError) as caught:
        script.run(place)
    assert script.report.status == "diverged" and script.report.divergence is caught.value
    assert not any(word in str(caught.value) for word in ("hook", "lightning-det ", "Deterministic("))
    with pytest.raises(DivergenceError):
        script.loop.state_dict()
    return caught.value


@pytest.mark.parametrize(("place", "step"), [("step 1", 2), ("epoch 0", 4)])
@pytest.mark.parametrize(("name", "kind"), [("optimizer", "optimizer"), ("model", "param")])
def test_a_forgotten_part_is_named_before_the_first_step(tmp_path, place, step, name, kind):
    Script(tmp_path).run()
    error = divergence_of(script := without(name)(tmp_path), place)
    assert (error.check, error.kind, error.step, script.journal) == ("restore", kind, step, [])
    assert "load the model, each optimizer and each scheduler" in str(error)


def test_a_forgotten_scheduler_is_saved_unless_it_is_ignored(tmp_path):
    Script(tmp_path).run()
    assert without("scheduler")(tmp_path).run("step 5").report.status == "verified"
    error = divergence_of(without("scheduler")(tmp_path, ignore=["self.scheduler"]), "step 5")
    assert (error.kind, error.step, error.epoch, error.batch_idx) == ("lr", 8, 2, 0)
    assert "a scheduler was not restored" in str(error)


class Faulty(Script):
    fault = None

    def step(self, batch):
        fault = self.fault if self.loop.step == 6 else None
        self.optimizer.zero_grad()
        fault == "rng" and noise()
        loss = self.model(batch).square().mean()
        self.loop.record(loss=loss.item() + (fault == "loss"), extra={"seen": [fault == "tracked"]})
        loss.backward()
        self.model[3].bias.grad += fault == "grad"
        self.optimizer.step()
        self.model[3].bias.data += fault == "param"

    def after_epoch(self, epoch):
        with self.loop.validation():
            self.loop.record(extra=self.fault == "metric")


def faulty(fault, folder, **options):
    return type("Faulty", (Faulty,), {"fault": fault})(folder, **options)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("loss", "loss"), ("grad", "3.bias"), ("param", "3.bias"), ("tracked", "extra"), ("rng", "python")],
)
def test_a_fault_is_placed(tmp_path, kind, name):
    Faulty(tmp_path).run()
    error = divergence_of(faulty(kind, tmp_path), "step 1")
    assert (error.step, error.epoch, error.batch_idx, error.kind, error.names[0]) == (6, 1, 2, kind, name)


def test_a_validations_value_only_warns_and_any_value_can_be_ignored(tmp_path):
    Faulty(tmp_path).run()
    with pytest.warns(match="metric of extra"):
        assert faulty("metric", tmp_path).run("step 1").report.status == "diverged"
    for fault in ("metric", "tracked"):
        assert faulty(fault, tmp_path, ignore=["extra"]).run("step 1").report.status == "verified"


def test_a_change_is_accepted_by_a_branch_or_with_a_warning(tmp_path):
    Faulty(tmp_path).run()
    statuses = [faulty("grad", tmp_path, branch="new").run("step 1").report.status for _ in range(2)]
    assert statuses == ["restored", "verified"]
    with pytest.warns(match="grad of 3.bias"):
        assert faulty("grad", tmp_path, on_divergence="warn").run("step 1").loop.step == 12


def test_without_the_ledger_nothing_is_claimed(tmp_path):
    whole = Script(tmp_path).run()
    with pytest.warns(match="is missing"):
        resumed = Script(tmp_path, ledger_dir=tmp_path / "elsewhere").run("epoch 0")
    assert resumed.report.status == "unverifiable" and resumed.weights == whole.weights


class SavesTooEarly(Script):
    def after_epoch(self, epoch):
        self.save(f"early {epoch}")
        self.scheduler.step()


def test_a_save_before_the_last_change_warns_at_once(tmp_path):
    script = SavesTooEarly(tmp_path)
    script.saves = ["early 1"]
    with pytest.warns(match=r"changed lr of optimizers\[0\].* after it saved"):
        script.run()
    assert divergence_of(SavesTooEarly(tmp_path), "early 1").kind == "lr"


def test_a_save_between_two_passes_warns(tmp_path):
    class Between(Script):
        def after_epoch(self, epoch):
            self.save("between")
            list(self.loop.batches([torch.ones(1)]))

    with pytest.warns(match="between two passes"):
        Between(tmp_path).run()


def test_show_and_diff_read_the_ledgers(tmp_path, capsys):
    for name, fault in {"first": None, "second": None, "other": "grad"}.items():
        faulty(fault, tmp_path, ledger_dir=tmp_path / name).run()
    faulty(None, tmp_path, ledger_dir=tmp_path / "second").run()
    first, other = str(tmp_path / "first"), str(tmp_path / "other")
    assert main(["show", first]) == 0 and "0-11" in capsys.readouterr().out
    assert main(["diff", first, str(next((tmp_path / "second").iterdir()))]) == 0
    assert main(["diff", first, other]) == 1
    assert "step 6" in capsys.readouterr().out


@pytest.mark.slow
def test_a_plain_loop_imports_no_lightning(tmp_path):
    code = """
import pathlib, sys
from tests.loop.script import Script, assert_resumes
assert_resumes(Script, pathlib.Path())
print(*sys.modules)
"""
    imported = set(python("-c", code, cwd=tmp_path).splitlines()[-1].split())
    assert "lightning_det.loop.host" in imported
    assert not imported & {"lightning", "lightning_fabric", "pytorch_lightning"}


def test_a_mask_that_the_script_prunes_after_loading_stays(tmp_path):
    def train(checkpoint):
        torch.manual_seed(1)
        model = prune.l1_unstructured(torch.nn.Linear(8, 1), "weight", 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with DeterministicLoop(model, optimizer, ledger_dir=tmp_path, branch="sparser" if checkpoint else None) as loop:
            parts = [model, optimizer, loop]
            if checkpoint:
                for part, state in zip(parts, checkpoint, strict=True):
                    part.load_state_dict(state)
                prune.l1_unstructured(model, "weight", 3)
            for _ in loop.epochs(2 if checkpoint else 1):
                for batch in loop.batches([torch.ones(8)]):
                    model(batch).sum().backward()
                    optimizer.step()
        return [part.state_dict() for part in parts]

    first = train(None)
    with pytest.warns(UserWarning, match="begins with another buffer of weight_mask"):
        assert train(first)[0]["weight_mask"].sum() == 3
