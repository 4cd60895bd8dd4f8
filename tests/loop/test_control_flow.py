"""`break`, `continue`, exceptions and misuse."""

import os
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from lightning_det import DeterministicLoop
from tests.loop.script import Rows, Script, assert_resumes


class Skips(Script):
    """Leaves out every third batch, and each epoch's last. A progress bar holds the batches beyond the `break`."""

    def train(self, loop):
        for epoch in tqdm(loop.epochs(4), disable=True):
            bar = tqdm(loop.batches(self.loader), disable=True)
            for batch in bar:
                if loop.step % 3 == 0:
                    continue
                self.step(batch)
                if loop.step % 3 == 2:
                    break
                self.save(f"step {loop.step}")
            assert loop.step == 3 * epoch + 3
            self.after_epoch(epoch)
            self.save(f"epoch {epoch}")


def test_break_and_continue_end_a_step(tmp_path):
    assert_resumes(Skips, tmp_path, ("step 1", "epoch 0", "step 7"))
    assert Skips(tmp_path).run("epoch 0").report.verified_steps == 9


class Stops(Script):
    steps, at_top = 12, False

    def train(self, loop):
        for epoch in loop.epochs(3):
            for batch in loop.batches(self.loader):
                if self.at_top and loop.step == self.steps:
                    return
                self.step(batch)
                self.save(f"step {loop.step}")
                if not self.at_top and loop.step + 1 == self.steps:
                    return
            self.after_epoch(epoch)


@pytest.mark.parametrize("at_top", [False, True])
@pytest.mark.parametrize("steps", [6, 8])
def test_a_stopped_run_is_extended(tmp_path, at_top, steps):
    whole = Stops(tmp_path).run()
    short = type("Short", (Stops,), {"steps": steps, "at_top": at_top})(tmp_path).run()
    short.write(tmp_path / "end")
    assert short.loop.step == steps
    for place, status, verified in [("step 2", "verified", steps - 3), ("end", "restored", 0)]:
        resumed = Stops(tmp_path).run(place)
        assert (resumed.report.status, resumed.report.verified_steps) == (status, verified)
        assert resumed.weights == whole.weights


class Fails(Script):
    def forward(self, batch):
        loss = super().forward(batch)
        if self.loop.step == 6:
            raise KeyError("the user's own")
        return loss


class Catches(Fails):
    def train(self, loop):
        try:
            super().train(loop)
        except KeyError:
            self.write(self.folder / "half")


@pytest.mark.parametrize("kind", [Fails, Catches])
def test_a_half_done_step_is_no_evidence_and_its_save_is_marked(tmp_path, kind):
    script = kind(tmp_path)
    try:
        script.run()
    except KeyError:
        script.write(tmp_path / "half")
    assert (tmp_path / "half").exists() and not torch.are_deterministic_algorithms_enabled()
    report = Script(tmp_path).run("step 1").report
    assert (report.status, report.verified_steps) == ("verified", 4)
    with pytest.warns(match="half-done step"):
        assert Script(tmp_path).run("half").report.status == "unverifiable"


def test_the_set_up_is_undone_and_the_users_objects_stay_as_they_were(tmp_path):
    class Looks(Script):
        def before_epoch(self, epoch):
            assert torch.are_deterministic_algorithms_enabled() and "HOROVOD_FUSION_THRESHOLD" in os.environ
            pickle.dumps((self.model, self.optimizer, self.loader))

    script, variables = Looks(tmp_path), dict(os.environ)
    loader = dict(vars(script.loader))
    script.run()
    assert not torch.are_deterministic_algorithms_enabled() and dict(os.environ) == variables
    assert vars(script.loader) == loader and not script.optimizer._optimizer_step_post_hooks


def test_lengths_are_what_is_left(tmp_path):
    class Measures(Script):
        def train(self, loop):
            self.lengths = len(loop.epochs(3)), len(loop.batches(self.loader))
            super().train(loop)

    assert Measures(tmp_path).run().lengths == (3, 4)
    script = Measures(tmp_path)
    script.train = lambda loop: vars(script).update(
        lengths=[(len(loop.epochs(3)), len(loop.batches(script.loader))) for _ in loop.epochs(2)]
    )
    assert script.run("step 4").lengths == [(2, 3)]


def test_batches_may_be_taken_one_by_one(tmp_path):
    class ByHand(Script):
        def train(self, loop):
            batches = loop.batches(DataLoader(Rows(40), 2, shuffle=True))
            while self.step(next(batches)) or self.save(f"step {loop.step}") or loop.step < 5:
                pass

    assert assert_resumes(ByHand, tmp_path, ("step 2",)).loop.step == 6


@pytest.mark.parametrize("call", ["epochs(1)", "batches([])", "record(loss=1)", "validation()"])
def test_a_call_outside_the_context_is_refused(tmp_path, call):
    script = Script(tmp_path)
    for loop in (script.make_loop(), script.run().loop):
        with pytest.raises(RuntimeError, match="only inside the loop's context"):
            eval(f"loop.{call}", {"loop": loop})


@pytest.mark.parametrize(
    ("code", "error", "text"),
    [
        ("loop.epochs(1.5)", ValueError, "an integer"),
        ("loop.batches(3)", TypeError, "a DataLoader or another iterable"),
        ("list(zip(loop.batches([1, 2]), loop.batches([1, 2])))", RuntimeError, r"loop.batches\(zip"),
        ("[0 for _ in loop.epochs(3) for _ in loop.epochs(2)]", RuntimeError, "Another loop.epochs"),
        ("loop.__enter__()", RuntimeError, "Make a new one"),
        ("loop.load_state_dict({'model': {}, 'loop': {}})", ValueError, r"checkpoint\[\"loop\"\]"),
        ("loop.load_state_dict({'lightning_det_loop': (1, {})})", RuntimeError, "damaged"),
        ("loop.load_state_dict({'lightning_det_loop': (2, 0, 0)})", RuntimeError, "Upgrade"),
        ("[loop.load_state_dict(loop.state_dict()) for _ in loop.epochs(1)]", RuntimeError, "has begun to train"),
        ("DeterministicLoop(optimizer, model)", TypeError, "model must be a torch Module"),
        ("DeterministicLoop(model, [])", TypeError, "optimizer must be"),
        ("DeterministicLoop(model, optimizer, steps_after_stop=1)", TypeError, "DeterministicLoop has no argument"),
        ("DeterministicLoop(model, optimizer, every_n_steps=0)", ValueError, "every_n_steps"),
    ],
)
def test_misuse_is_named(tmp_path, code, error, text):
    script = Script(tmp_path)
    with pytest.raises(error, match=text), script.make_loop() as loop:
        eval(code, vars(script) | {"loop": loop, "DeterministicLoop": DeterministicLoop})
