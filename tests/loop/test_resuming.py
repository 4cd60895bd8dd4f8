"""Where a resume goes on, and what it gives back."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_det import DeterministicLoop, DivergenceError
from tests.loop.script import Rows, Script, assert_resumes, noise


def test_a_save_counts_its_batch_or_its_epoch_as_done(tmp_path):
    whole = Script(tmp_path).run()
    assert whole.report.status == "fresh" and whole.loop.step == 12
    for place, first, verified in [("step 1", 2, 10), ("step 3", "after", 8), ("epoch 0", 4, 8), ("step 10", 11, 1)]:
        resumed = Script(tmp_path).run(place)
        assert (resumed.journal[0][0], resumed.report.verified_steps) == (first, verified)
        assert resumed.weights == whole.weights and resumed.scheduler.last_epoch == 3
    for place in ("step 11", "epoch 2"):
        resumed = Script(tmp_path).run(place)
        assert (resumed.report.status, resumed.scheduler.last_epoch, resumed.loop.step) == ("restored", 3, 12)


def test_loading_only_the_weights_gives_another_run(tmp_path):
    class Forgetful(Script):
        def parts(self):
            return {"model": self.model, "optimizer": self.optimizer}

    assert Script(tmp_path).run().weights != Forgetful(tmp_path).run("epoch 0").weights


def test_a_resumed_run_is_resumed_and_the_checkpoints_seed_wins(tmp_path):
    class Again(Script):
        seed = 2

        def train(self, loop):
            self.is_saving = True
            super().train(loop)

    whole = Script(tmp_path).run()
    for place in ("step 1", "step 2", "epoch 0", "step 4", "epoch 1"):
        with pytest.warns(match="this job's seed is 2"):
            resumed = Again(tmp_path).run(place)
        assert resumed.report.status == "verified" and resumed.weights == whole.weights


@pytest.mark.parametrize("order", list(itertools.permutations(["loop", "model", "optimizer"]))[::2])
@pytest.mark.parametrize("inside", [True, False])
def test_loads_in_any_order(tmp_path, order, inside):
    whole, script = Script(tmp_path).run(), Script(tmp_path)
    script.loop, script.is_saving, checkpoint = script.make_loop(), False, torch.load(tmp_path / "step 5")

    def load():
        for name in (*order, "scheduler"):
            script.parts()[name].load_state_dict(checkpoint[name])
            noise()

    inside or load()
    with script.loop:
        inside and load()
        assert script.loop.step == 6
        script.train(script.loop)
    assert script.report.status == "verified" and script.weights == whole.weights


class Accumulates(Script):
    """Its windows span the epochs' ends."""

    def step(self, batch):
        self.forward(batch).backward()
        if self.loop.step % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


class PreparesEachEpoch(Script):
    def before_epoch(self, epoch):
        self.model.train()
        self.scale, self.optimizer.param_groups[0]["lr"] = noise(), 0.01 / (epoch + 1)

    def forward(self, batch):
        return super().forward(batch * self.scale)

    def after_epoch(self, epoch):
        noise()


class SavesAtTheTop(PreparesEachEpoch):
    def before_epoch(self, epoch):
        noise()
        self.save(f"top {epoch}")
        super().before_epoch(epoch)


class SwitchesThings(Script):
    def set_up(self):
        self.model.scale, self.model.mean = 1.0, MeanMetric()

    def forward(self, batch):
        self.model.mean.update(batch.sum())
        return super().forward(batch * self.model.scale + self.model.mean.compute())

    def after_epoch(self, epoch):
        self.model.scale *= 0.5
        self.model[1].eval()
        self.model[0].requires_grad_(False)


class SavesInEvalMode(Script):
    def save(self, place):
        self.model.eval()
        with self.loop.validation():
            self.loop.record(accuracy=self.model(torch.rand(2, 3)))
            super().save(place)
            self.loop.record(accuracy=noise())
        self.model.train()


class Adversarial(Script):
    def set_up(self):
        self.critic = nn.Linear(1, 1)
        self.critics = torch.optim.SGD(self.critic.parameters(), 0.1, 0.9)

    def make_loop(self):
        return DeterministicLoop({"a": self.model, "b": self.critic}, [self.optimizer, self.critics], **self.options)

    def parts(self):
        return super().parts() | {"critic": self.critic, "critics": self.critics}

    def step(self, batch):
        for optimizer, sign in ((self.critics, 1), (self.optimizer, -1)):
            optimizer.zero_grad()
            (sign * self.critic(self.forward(batch)[None])).backward()
            optimizer.step()


class Closure(Script):
    def set_up(self):
        self.optimizer = torch.optim.LBFGS(self.model.parameters(), 0.01, max_iter=2)

    def after_epoch(self, epoch):
        pass

    def step(self, batch):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.forward(batch)).backward()
            return loss

        self.optimizer.step(closure)


class TwoPasses(Script):
    """The code between them draws."""

    def train(self, loop):
        other = DataLoader(Rows(4), 2, shuffle=True)
        for epoch in loop.epochs(2):
            for loader in (self.loader, other, self.loader):
                scale = noise()
                for batch in loop.batches(loader):
                    self.step(batch * scale)
                    self.save(f"step {loop.step}")
            self.save(f"epoch {epoch}")


class CountsSteps(Script):
    """It has no epochs."""

    def train(self, loop):
        while loop.step < 11:
            for batch in loop.batches(self.loader):
                self.step(batch)
                self.save(f"step {loop.step}")
                if loop.step == 10:
                    break
            self.save(f"epoch {loop.step // 4 - 1}" if loop.step < 11 else "end")


class InStages(Script):
    def train(self, loop):
        for batch in loop.batches(DataLoader(Rows(2), 2)):
            self.step(batch)
        for self.epochs in (1, 3):
            super().train(loop)
            self.optimizer.param_groups[0]["eps"] = 1e-6
            noise()


@pytest.mark.parametrize(
    "kind",
    [Accumulates, PreparesEachEpoch, SwitchesThings, SavesInEvalMode, Adversarial, Closure, CountsSteps, InStages],
)
def test_resumes(tmp_path, kind):
    assert_resumes(kind, tmp_path)


class DecaysBeforeThePass(Script):
    """The steps change the rate too."""

    factor = 0.5

    def before_epoch(self, epoch):
        self.optimizer.param_groups[0]["lr"] *= self.factor

    def step(self, batch):
        super().step(batch)
        self.optimizer.param_groups[0]["lr"] *= 0.9


class SchedulesBeforeThePass(Script):
    def before_epoch(self, epoch):
        epoch and self.scheduler.step()

    def after_epoch(self, epoch):
        pass


class ForgetsThatScheduler(SchedulesBeforeThePass):
    def parts(self):
        return {name: part for name, part in super().parts().items() if name != "scheduler"}


@pytest.mark.parametrize("kind", [DecaysBeforeThePass, SchedulesBeforeThePass, ForgetsThatScheduler])
def test_a_rate_that_is_changed_before_the_pass_is_not_changed_twice(tmp_path, kind):
    assert_resumes(kind, tmp_path, ("epoch 0", "step 5", "step 9"))


def test_another_rate_before_the_pass_is_not_hidden(tmp_path):
    DecaysBeforeThePass(tmp_path).run()
    with pytest.raises(DivergenceError) as raised:
        type("Other", (DecaysBeforeThePass,), {"factor": 0.4})(tmp_path).run("step 5")
    assert raised.value.kind == "lr"


def test_an_activation_is_judged_by_the_step_after_a_save_in_the_loops_body(tmp_path):
    class CachesAnActivation(Script):
        def forward(self, batch):
            self.model.hidden = self.model[0](batch.float()).detach()
            return super().forward(batch)

    assert_resumes(CachesAnActivation, tmp_path, places=["step 5"])


def test_a_save_before_the_inner_loop_repeats_the_epochs_start(tmp_path):
    assert_resumes(SavesAtTheTop, tmp_path, ("top 0", "top 2"))


def test_an_epoch_may_have_several_passes(tmp_path):
    whole = assert_resumes(TwoPasses, tmp_path, ("step 1", "step 4", "step 7", "epoch 0", "step 12", "step 15"))
    assert len(whole.journal) == 20


def test_an_open_window_is_kept_in_a_copy(tmp_path):
    class InMemory(Accumulates):
        def write(self, path):
            checkpoints[path] = {"loop": self.loop.state_dict()} | {
                name: copy.deepcopy(part.state_dict()) for name, part in self.parts().items() if name != "loop"
            }

        def read(self, path):
            for name, part in self.parts().items():
                part.load_state_dict(checkpoints[path][name])

    checkpoints = {}
    assert_resumes(InMemory, tmp_path, ("step 0", "step 3"))
    own = checkpoints[tmp_path / "step 3"]["loop"]["lightning_det_loop"][1]["ranks"][0]
    assert len(own["now"]["gradients"]["pending"]) == 6


def test_a_save_before_training_is_verified(tmp_path):
    class SavesFirst(Script):
        def train(self, loop):
            self.save("start")
            super().train(loop)

    assert_resumes(SavesFirst, tmp_path, ("start",), per_rank_streams=True)


def test_a_save_after_the_context_extends_the_run(tmp_path):
    short = type("Short", (Script,), {"epochs": 2})(tmp_path).run()
    short.write(tmp_path / "end")
    extended = Script(tmp_path).run("end")
    assert extended.report.status == "restored" and "first batch" in extended.report.reason
    assert extended.weights == Script(tmp_path).run().weights


def test_tracked_attributes_are_restored_before_the_epochs_start(tmp_path):
    class Counts(Script):
        def set_up(self):
            self.model.calls = 0

        def before_epoch(self, epoch):
            seen.append(self.model.calls)

        def forward(self, batch):
            self.model.calls += 1
            return super().forward(batch * self.model.calls)

    seen = []
    assert_resumes(Counts, tmp_path, ("step 5", "epoch 1"), track=["calls"])
    assert seen == [0, 4, 8, 6, 8, 8]


def test_every_n_steps(tmp_path):
    assert_resumes(Accumulates, tmp_path, ("step 3",), every_n_steps=3)
    assert Accumulates(tmp_path, every_n_steps=3).run("step 3").report.verified_steps == 2
