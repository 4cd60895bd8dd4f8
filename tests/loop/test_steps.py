"""`loop.steps` and `loop.stop_requested`, in a script after the manner of nanoGPT."""

import os
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_det import DeterministicLoop, DivergenceError
from tests.loop.frameworks import join_ranks, rank, world_size
from tests.loop.script import Script, assert_resumes
from tests.support.processes import on_ranks


def pretrain(folder, resume=None, steps=12, *, saves_at="top", track=("x", "best"), signal_at=None, has_loop=True):
    """It accumulates two batches, which are views of the data, and prefetches one. Returns what a test compares."""
    join_ranks()
    torch.manual_seed(0)
    data = torch.randn(200, 3)
    model = inner = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))
    if world_size() > 1:
        model = DistributedDataParallel(inner)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank())
    private = np.random.default_rng(rank())

    def get_batch():
        start = int(torch.randint(90, ())) + private.integers(90)
        return data[start : start + 4]

    def save():
        state = loop.state_dict()
        if rank() == 0:
            torch.save([inner.state_dict(), optimizer.state_dict(), state], folder / f"{step}.pt")

    x = get_batch()
    best = 1e9
    loop = DeterministicLoop(model, optimizer, ledger_dir=folder / "ledger", track=track)
    if resume is not None:
        for part, state in zip((inner, optimizer, loop), torch.load(folder / f"{resume}.pt"), strict=True):
            part.load_state_dict(state)
    with loop if has_loop else nullcontext():
        for step in loop.steps(steps) if has_loop else range(steps):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            if step == signal_at and rank() == world_size() - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if step % 4 == 0 and rank() == 0:
                with torch.no_grad():
                    best = min(best, inner.eval()(get_batch()).square().mean().item())
                inner.train()
            if saves_at == "top" and (step % 4 == 0 or loop.stop_requested):
                save()
                if loop.stop_requested:
                    break
            for _ in range(2):
                loss = model(x).square().mean()
                x = get_batch()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if saves_at == "bottom" and (step % 4 == 0 or loop.stop_requested):
                save()
                if loop.stop_requested:
                    break
    return [tensor.tolist() for tensor in (*inner.parameters(), data, torch.tensor(best))], loop.report, loop.step


@pytest.mark.parametrize(("saves_at", "repeated"), [("top", 1), ("bottom", 0)])
def test_resumes_and_is_the_run_without_the_package(tmp_path, saves_at, repeated):
    whole, _, _ = pretrain(tmp_path, saves_at=saves_at)
    assert whole == pretrain(tmp_path, saves_at=None, has_loop=False)[0]
    for step in (0, 4, 8):  # each later checkpoint has been written again by a resumed run
        result, report, _ = pretrain(tmp_path, step, saves_at=saves_at)
        assert (result, report.status, report.verified_steps) == (whole, "verified", 11 - step + repeated)


def test_a_prefetched_batch_that_is_not_tracked_is_a_divergence(tmp_path):
    pretrain(tmp_path, track=())
    with pytest.raises(DivergenceError) as raised:
        pretrain(tmp_path, 4, track=())
    assert raised.value.step == 4


def with_variables(folder, start, resume=None):
    """`batch` begins as another view of the data in each process. Two names lead to `seen`."""
    script = Script(folder, track=["batch", "seen", "count"])
    script.is_saving = not resume
    data = torch.arange(60.0).view(20, 3)
    batch = {"x": data[start : start + 4]}
    alias = seen = []
    count = 0
    with script.make_loop() as script.loop:
        resume and script.read(folder / resume)
        for step in script.loop.steps(4):
            script.save(f"step {step}")
            script.step(batch["x"])
            batch = {"x": data[step : step + 4]}
            seen.append(f"step {step}")
            count += 1000
    return script.weights, data.tolist(), alias, count


@pytest.mark.parametrize("place", ["step 0", "step 2"])
def test_tracked_variables_come_back_without_overwriting_the_data_or_losing_an_alias(tmp_path, place):
    assert with_variables(tmp_path, 5) == with_variables(tmp_path, 9, place)


def test_a_run_is_cut_short_or_extended(tmp_path):
    whole, _, _ = pretrain(tmp_path, steps=14, saves_at=None)
    pretrain(tmp_path, steps=9, saves_at="bottom")
    assert pretrain(tmp_path, 4, steps=7, saves_at=None)[1].status == "verified"
    assert pretrain(tmp_path, 8, steps=9, saves_at=None)[1].divergence is None
    for step, status in [(4, "verified"), (8, "restored")]:
        result, report, _ = pretrain(tmp_path, step, steps=14, saves_at=None)
        assert (result, report.status) == (whole, status)


def stop_and_resume(folder, saves_at):
    whole, _, _ = pretrain(folder, saves_at=saves_at)
    killed, report, _ = pretrain(folder, 4, saves_at=saves_at)
    assert (killed, report.status) == (whole, "verified")
    _, _, done = pretrain(folder, saves_at=saves_at, signal_at=5)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    world_size() == 1 or torch.distributed.barrier()
    result, report, _ = pretrain(folder, done - (saves_at == "bottom"), saves_at=saves_at)
    return done, result == whole, report.status


@pytest.mark.parametrize(("saves_at", "ranks", "done"), [("top", 1, 5), ("bottom", 1, 6), ("top", 3, 6)])
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, saves_at, ranks, done):
    assert on_ranks(stop_and_resume, tmp_path, saves_at, ranks=ranks) == [(done, True, "restored")] * ranks


class StopsInAPass(Script):
    epochs = 20

    def train(self, loop):
        for _ in loop.epochs(self.epochs):
            for batch in loop.batches(self.loader):
                self.step(batch)
                if loop.stop_requested:
                    return
                if loop.step == 2 and rank() == 0:
                    os.kill(os.getpid(), signal.SIGUSR1)
                    assert not loop.stop_requested


def stop_in_a_pass(folder):
    join_ranks()
    loop = StopsInAPass(folder).run().loop
    return loop.step, loop.stop_requested


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_pass_is_stopped_too_and_all_reads_of_a_step_agree(tmp_path, ranks):
    [(step, is_requested)] = set(on_ranks(stop_in_a_pass, tmp_path, ranks=ranks))
    assert is_requested and 4 <= step <= (4 if ranks == 1 else 36)


def test_signals_are_caught_only_once_the_script_asks_and_its_own_handler_stays(tmp_path):
    earlier = signal.signal(signal.SIGUSR1, own := lambda *_: None)
    usual = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with Script(tmp_path).make_loop() as loop:
            for _ in loop.steps(1):
                assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not loop.stop_requested
                assert callable(signal.getsignal(signal.SIGTERM)) and signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, earlier)
        signal.signal(signal.SIGTERM, usual)


class Overflows(Script):
    """The scaler leaves out the first updates, and the script neither records nor saves it."""

    def train(self, loop):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-6)
        for step in loop.steps(8):
            self.journal.append((step, scaler.get_scale()))
            scaler.scale(self.model(torch.randn(4, 3)).half().square().mean().float()).backward()
            scaler.step(self.optimizer)
            scaler.update()
            self.optimizer.zero_grad()
            self.save(f"step {step}")


def test_a_step_whose_update_was_left_out_counts_as_done(tmp_path):
    whole = assert_resumes(Overflows, tmp_path, ("step 1", "step 5"))
    assert whole.journal[2][1] < whole.journal[1][1]
    assert Overflows(tmp_path).run("step 1").journal[0][0] == 2


class AccumulatesOverSteps(Script):
    def train(self, loop):
        for step in loop.steps(9):
            self.save(f"top {step}")
            self.model(torch.randn(4, 3)).square().mean().backward()
            if step % 3 == 2:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.save(f"bottom {step}")


def test_an_open_window_is_kept(tmp_path):
    assert_resumes(AccumulatesOverSteps, tmp_path, ("top 3", "bottom 3", "top 4", "top 5"))


class ReadsAnIterator(Script):
    last = 9

    def train(self, loop):
        batches = (batch for _ in range(9) for batch in self.loader)
        for step in loop.steps(self.last):
            self.step(next(batches))
            self.save(f"step {step}")


def test_an_iterator_that_the_body_reads_is_named_as_lost(tmp_path):
    with pytest.warns(match="batches"):
        type("Short", (ReadsAnIterator,), {"last": 3})(tmp_path).run()
    report = ReadsAnIterator(tmp_path).run("step 2").report
    assert (report.status, report.lost) == ("partial", ["batches"])


class InStages(Script):
    """It saves inside a validation at the top, and draws between the stages."""

    def train(self, loop):
        for end in (4, 8):
            torch.rand(3)
            for step in loop.steps(end):
                with loop.validation():
                    loop.record(score=torch.rand(()))
                    self.save(f"top {step}")
                self.step(torch.randn(4, 3))
                self.save(f"bottom {step}")


def test_steps_may_come_in_stages(tmp_path):
    assert_resumes(InStages, tmp_path, ("top 2", "bottom 3", "top 4", "bottom 5"))


class LeavesAtTheTop(Script):
    last = 8

    def train(self, loop):
        for step in loop.steps(100):
            torch.rand(3)
            if step == self.last:
                break
            self.step(torch.randn(4, 3))


def test_a_step_that_is_left_at_its_top_is_taken_again_by_a_longer_run(tmp_path):
    type("Short", (LeavesAtTheTop,), {"last": 3})(tmp_path).run().write(tmp_path / "end")
    assert LeavesAtTheTop(tmp_path).run("end").weights == LeavesAtTheTop(tmp_path).run().weights


def test_a_loop_without_a_recorded_step_gets_a_warning(tmp_path):
    script = Script(tmp_path)
    with pytest.warns(match="no step recorded"), script.make_loop() as script.loop:
        script.step(torch.randn(4, 3))


def test_steps_inside_an_epoch_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"loop.batches\(range"), Script(tmp_path).make_loop() as loop:
        [0 for _ in loop.epochs(1) for _ in loop.steps(2)]


def with_patience(folder, resume=None):
    """It evaluates at the top, counts that in three ways, and saves twice."""
    script = Script(folder, track=["evaluations"])
    script.scheduler = scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(script.optimizer, patience=3)
    script.is_saving = True
    scores = []
    evaluations = 0
    with script.make_loop() as script.loop:
        resume and script.read(folder / resume)
        for step in script.loop.steps(12):
            if step % 2 == 0:
                script.save(f"before {step}")
                scores.append(torch.rand(()).item())
                scheduler.step(1.0)
                evaluations += 1
                script.save(f"after {step}")
            script.step(torch.randn(4, 3))
    return (script.weights, scores, evaluations, scheduler.last_epoch), script.report.status


@pytest.mark.parametrize("place", ["before 2", "after 2", "after 4", "after 8"])
def test_the_code_above_a_save_at_the_top_counts_once(tmp_path, place):
    whole, _ = with_patience(tmp_path)
    assert with_patience(tmp_path, place) == (whole, "verified")


def saving_once(folder, resume=None, *, counts=True):
    """As with a save for the best score, its resume does not come to the save again."""
    script = Script(folder)
    script.is_saving = True
    scores = []
    with script.make_loop() as script.loop:
        resume and script.read(folder / resume)
        for step in script.loop.steps(8):
            if counts:
                scores.append(0.5)
            if step == 4 and not resume:
                script.save("best")
            script.step(torch.randn(4, 3))
            scores.append(1.5)
    return script.report.status, script.report.lost


@pytest.mark.parametrize(("counts", "verdict"), [(True, ("partial", ["scores"])), (False, ("verified", []))])
def test_what_counts_twice_above_a_save_that_is_passed_over_is_named(tmp_path, counts, verdict):
    saving_once(tmp_path, counts=counts)
    assert saving_once(tmp_path, "best", counts=counts) == verdict


class TrainsInSomeSteps(Script):
    """As DQN, it collects in each step, and trains in every third after a warm-up."""

    def train(self, loop):
        collected = []
        for step in loop.steps(12):
            collected.append(torch.rand(()).item())
            if step > 1 and step % 3 == 0:
                self.step(torch.randn(4, 3) * sum(collected))
            self.save(f"step {step}")


def test_after_a_first_step_without_training_a_save_counts_its_step_as_done(tmp_path):
    assert_resumes(TrainsInSomeSteps, tmp_path, ("step 1", "step 3", "step 4", "step 8"))


def test_a_save_at_the_end_of_that_first_step_gets_a_warning(tmp_path):
    with pytest.warns(match=r"did not train.*loop.batches\(range"):
        type("Early", (TrainsInSomeSteps,), {"saves": ["step 0"]})(tmp_path).run()
