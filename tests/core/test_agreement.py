"""Whatever befalls one rank, all ranks come to the same end, and none hangs."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_det import DivergenceError
from tests.data.test_randomness import rows_by_epoch
from tests.strategies.configurations import ROWS, recipe, with_strategy
from tests.support.data import shuffled
from tests.support.faults import NAMES, STEP, Faulty, edit_checkpoint
from tests.support.model import Model
from tests.support.processes import on_ranks
from tests.support.runs import AT_EPOCH_END, assert_same_ending, prepare, train


def ddp(*arguments, devices=3, **options):
    return with_strategy(recipe(*arguments, **options), "det_ddp", devices)


def attempt(root, chosen, name, source=None):
    """The run, whether a DivergenceError stopped it, and its warnings."""
    run, stopped = prepare(root, chosen, name, source), False
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            run.fit()
        except DivergenceError:
            stopped = True
    return run, stopped, [str(warning.message) for warning in warned if "lightning_det:" in str(warning.message)]


def diverges_in_each_kind(root):
    source = train(root, ddp(save=AT_EPOCH_END)).checkpoints[0]
    errors = {}
    for kind in NAMES:
        run, stopped, _ = attempt(root, ddp(partial(Faulty, kind, rank=1), save=AT_EPOCH_END), kind, source)
        error = run.report.divergence
        errors[kind] = stopped, run.checkpoints, error.step, error.rank, error.kind, error.names, str(error)
    return errors


def test_a_divergence_on_one_rank_stops_all_with_one_error(tmp_path):
    first, *others = on_ranks(diverges_in_each_kind, tmp_path)
    assert others == [first, first]
    for kind, name in NAMES.items():
        assert first[kind][:-1] == (True, [], STEP, 1, kind, [name])


def drifts(root, policy, saves):
    chosen = ddp(partial(Faulty, "param", rank=2), options={"on_divergence": policy}, max_epochs=16)
    run, stopped, warned = attempt(root, chosen if saves else replace(chosen, save=None), "run")
    error = run.report.divergence
    return (error.check, error.step, error.rank, error.names), stopped, run.trainer.global_step, len(warned)


@pytest.mark.parametrize(("policy", "saves", "last"), [("raise", True, 7), ("raise", False, 32), ("auto", False, 64)])
def test_a_replica_that_drifts_is_named(tmp_path, policy, saves, last):
    outcomes = on_ranks(drifts, tmp_path, policy, saves)
    assert [found[:3] for found in outcomes] == [(("replica", STEP, 2, ["last.bias"]), policy == "raise", last)] * 3
    assert [found[3] for found in outcomes] == [policy == "auto", 0, 0]


class AllDrift(Model):
    def on_train_batch_end(self, *arguments):
        self.last.bias.data += self.global_rank * (self.global_step == 3)


class Renormalises(Model):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(ROWS, 5, max_norm=0.1)

    def loss(self, batch):
        return super().loss(batch + self.table(batch[:, 0].long()))


def reason_for(root, model):
    return attempt(root, ddp(model), "run")[0].report.reason


def test_without_a_majority_all_that_disagree_are_named(tmp_path):
    assert on_ranks(reason_for, tmp_path, AllDrift)[0].endswith("on ranks 0, 1 and 2")


def resumes_renormalised(root):
    whole = train(root, ddp(Renormalises))
    resumed = train(root, ddp(Renormalises), "resumed", whole.checkpoints[1])
    assert_same_ending(whole, resumed)
    return whole.report.status, resumed.report.status


def test_replicas_that_differ_by_design_are_exempt_and_resume(tmp_path):
    assert on_ranks(resumes_renormalised, tmp_path) == [("fresh", "verified")] * 3


def write_whole(root):
    train(root, ddp())


def resume(root, devices=3, policy="auto"):
    chosen = ddp(devices=devices, options={"on_divergence": policy, "per_rank_streams": devices != 3})
    run, stopped, warned = attempt(root, chosen, "resumed", root / "whole" / "0005.ckpt")
    epochs = [rows[:, 0].tolist() for rows in rows_by_epoch(run)]
    return run.report, stopped, warned, epochs, torch.rand(()).item()


@pytest.mark.parametrize("devices", [2, 4])
@pytest.mark.slow
def test_another_world_size_trains_on_as_a_branch(tmp_path, devices):
    on_ranks(write_whole, tmp_path)
    reports, stopped, warned, epochs, draws = zip(*on_ranks(resume, tmp_path, devices, ranks=devices), strict=True)
    assert not any(stopped)
    assert f"world size was 3 and is {devices}" in warned[0][0]
    assert {report.status for report in reports} == {"diverged"}
    assert sorted(row for shares in epochs for row in shares[-1]) == list(range(ROWS))
    assert len(set(draws)) == devices
    assert all(found[1] for found in on_ranks(resume, tmp_path, devices, "raise", ranks=devices))


def test_a_checkpoint_without_one_ranks_state_is_caught(tmp_path):
    on_ranks(write_whole, tmp_path)
    edit_checkpoint(tmp_path / "whole" / "0005.ckpt", lambda saved: saved["lightning_det"]["ranks"].pop())
    for report, stopped, _, epochs, _ in on_ranks(resume, tmp_path):
        assert (stopped, epochs, report.divergence.check, report.divergence.rank) == (True, [], "restore", 2)


def test_one_ranks_lost_ledger_leaves_all_unverified(tmp_path):
    on_ranks(write_whole, tmp_path)
    for part in tmp_path.glob("lightning_det/*/*/rank1/*"):
        part.unlink()
    for report, *_ in on_ranks(resume, tmp_path):
        assert (report.status, "rank1" in report.reason) == ("unverifiable", True)


def collectives(root, options):
    """On the default group. The fixed-order sum has a group of its own, in the place of one all-reduce a step."""
    counts = []
    for steps in (1, 1, 81):
        chosen = with_strategy(recipe(train=partial(shuffled, 1200), max_steps=steps, limit_val_batches=0), "ddp")
        train(root, replace(chosen, save=None, options=options))
        counts.append(dist.group.WORLD._get_sequence_number_for_group())
    return (counts[2] - 2 * counts[1] + counts[0]) / 80


def test_no_collective_is_added_to_every_step(tmp_path):
    ours, stock = (on_ranks(collectives, tmp_path, options)[0] for options in ({}, None))
    assert 0 < ours < stock - 1 + 0.25
