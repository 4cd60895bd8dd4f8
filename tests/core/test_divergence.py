"""Each kind of difference is caught, named and acted on as the policy says."""

import logging
import pickle
import random
import secrets
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_det import DivergenceError
from tests.support.data import BATCH, Rows, validation
from tests.support.faults import NAMES, STEP, Faulty, edit_checkpoint, flip_bit
from tests.support.model import Model
from tests.support.runs import Recipe, assert_same_ending, prepare, train


@pytest.fixture
def whole(tmp_path):
    return train(tmp_path, Recipe())


def diverge(root, recipe, source, name="diverged"):
    run = prepare(root, recipe, name, source)
    with pytest.raises(DivergenceError) as caught:
        run.fit()
    assert (run.report.status, run.report.divergence) == ("diverged", caught.value)
    return run


@pytest.mark.parametrize("kind", NAMES)
def test_names_the_step_kind_and_tensor(tmp_path, whole, kind):
    run = diverge(tmp_path, Recipe(partial(Faulty, kind)), whole.checkpoints[2])
    error = run.report.divergence
    assert (error.step, error.epoch, error.batch_idx, error.rank) == (STEP, 1, 2, 0)
    assert (error.check, error.kind, error.names) == ("replay", kind, [NAMES[kind]])
    assert run.report.verified_steps == STEP - 3
    assert len(run.checkpoints) == STEP - 3, "a checkpoint of the diverged run was written"


def test_the_message_and_its_pickle(tmp_path, whole):
    error = diverge(tmp_path, Recipe(partial(Faulty, "grad")), whole.checkpoints[2]).report.divergence
    lines = str(error).splitlines()
    assert lines[0] == "the resumed run differs from the recorded one at step 6 (epoch 1, batch 2) on rank 0."
    assert lines[1].startswith("  Same:     steps 3-5; in this step the batch, the generators")
    assert lines[2].startswith("  Differs:  grad of first.weight")
    assert lines[3] == "  The environment is the one that was recorded."
    assert 'on_divergence="warn"' in lines[-1]
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), vars(copy)) == (str(error), vars(error))


def test_a_difference_in_the_last_step_is_caught(tmp_path, whole):
    recipe = Recipe(partial(Faulty, "param", 11), save=None)
    assert diverge(tmp_path, recipe, whole.checkpoints[2]).report.divergence.step == 11


def test_steps_under_accumulation_are_told_apart(tmp_path):
    trainer = {"accumulate_grad_batches": 2}
    whole = train(tmp_path, Recipe(trainer=trainer))
    error = diverge(
        tmp_path, Recipe(partial(Faulty, "grad", 3), trainer=trainer), whole.checkpoints[0]
    ).report.divergence
    assert (error.step, error.batch_idx, error.kind) == (3, 2, "grad")


def test_a_resume_prints_one_line(tmp_path, whole, caplog):
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).addHandler(caplog.handler)
    train(tmp_path, Recipe(), "resumed", whole.checkpoints[2])
    train(tmp_path, Recipe(), "extended", whole.checkpoints[-1], max_epochs=4)
    verified, restored = dict.fromkeys(record for record in caplog.records if "lightning_det:" in record.getMessage())
    assert "resume verified: 9 replayed steps" in verified.getMessage()
    assert "resume restored:" in restored.getMessage()
    assert "nothing to compare" in restored.getMessage()


def test_a_branch_is_the_reference_for_its_own_checkpoints_only(tmp_path, whole):
    changed = Recipe(partial(Faulty, "lr"), options={"on_divergence": "warn"})
    with pytest.warns(UserWarning, match="new branch") as warned:
        branch = train(tmp_path, changed, "branch", whole.checkpoints[2])
    assert sum("differs from the recorded" in str(warning.message) for warning in warned) == 1
    assert (branch.report.status, branch.trainer.global_step) == ("diverged", 12)
    on_branch = train(tmp_path, Recipe(), "on branch", branch.checkpoints[5])
    on_trunk = train(tmp_path, Recipe(), "on trunk", whole.checkpoints[2])
    assert (on_branch.report.status, on_branch.weights) == ("verified", branch.weights)
    assert (on_trunk.report.status, on_trunk.weights) == ("verified", whole.weights)


def test_an_earlier_resume_is_neither_proof_nor_alarm(tmp_path):
    source = train(tmp_path, Recipe(), max_steps=5).checkpoints[-1]
    models = {"wrong": partial(Faulty, "param"), "wrong alike": partial(Faulty, "param"), "right": Model}
    runs = [train(tmp_path, Recipe(model), name, source) for name, model in models.items()]
    assert [run.report.status for run in runs] == ["restored"] * 3
    assert runs[0].weights == runs[1].weights != runs[2].weights


def test_what_a_run_did_after_it_diverged_is_no_alarm_for_its_earlier_checkpoints(tmp_path, whole):
    with pytest.warns(UserWarning, match="new branch"):
        changed = Recipe(partial(Faulty, "lr"), options={"on_divergence": "warn"})
        branch = train(tmp_path, changed, "branch", whole.checkpoints[2])
    again = train(tmp_path, Recipe(), "again", branch.checkpoints[0])
    assert (again.report.status, again.report.verified_steps, again.weights) == ("verified", STEP - 4, whole.weights)


def test_a_stopped_divergence_is_no_evidence(tmp_path, whole):
    stopped = diverge(tmp_path, Recipe(partial(Faulty, "param")), whole.checkpoints[2])
    again = train(tmp_path, Recipe(), "again", stopped.checkpoints[0])
    assert (again.report.status, again.weights) == ("verified", whole.weights)


def test_a_changed_environment_is_named_and_only_warns(tmp_path, whole):
    torch.set_num_threads(2)
    with pytest.warns(UserWarning, match="threads was 1 and is 2"):
        run = train(tmp_path, Recipe(partial(Faulty, "grad")), "resumed", whole.checkpoints[2])
    assert (run.report.status, run.trainer.global_step) == ("diverged", 12)
    diverge(tmp_path, Recipe(partial(Faulty, "grad"), options={"on_divergence": "raise"}), whole.checkpoints[2])


class WithPaths(Rows):
    def __getitem__(self, index):
        return {"rows": super().__getitem__(index), "path": f"/scratch/{secrets.token_hex(4)}"}


class ReadsRows(Faulty):
    def loss(self, batch):
        return super().loss(batch["rows"])


class DrawsIdly(Model):
    def loss(self, batch):
        random.seed()
        return super().loss(batch)


class LogsTheTime(Model):
    def on_validation_epoch_end(self):
        self.log("seconds", secrets.randbelow(2**20) / 8)


HARMLESS = {
    "batch": ({"model": partial(ReadsRows, None), "train": lambda: DataLoader(WithPaths(), BATCH)}, "path"),
    "rng": ({"model": DrawsIdly}, "python"),
    "metric": ({"model": LogsTheTime, "val": validation}, "seconds"),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_a_difference_that_leaves_training_alone_only_warns(tmp_path, kind):
    fields, name = HARMLESS[kind]
    whole = train(tmp_path, Recipe(**fields))
    with pytest.warns(UserWarning, match="training itself is unchanged"):
        run = train(tmp_path, Recipe(**fields), "resumed", whole.checkpoints[2])
    assert (run.report.status, run.report.divergence.kind, run.weights) == ("diverged", kind, whole.weights)
    assert all(name in found for found in run.report.divergence.names)
    diverge(tmp_path, Recipe(**fields, options={"on_divergence": "raise"}), whole.checkpoints[2])


def test_a_harmless_difference_does_not_hide_a_later_one(tmp_path):
    loader = HARMLESS["batch"][0]["train"]
    whole = train(tmp_path, Recipe(partial(ReadsRows, None), loader))
    with pytest.warns(UserWarning, match="unchanged"), pytest.raises(DivergenceError) as caught:
        train(tmp_path, Recipe(partial(ReadsRows, "grad"), loader), "resumed", whole.checkpoints[2])
    assert (caught.value.step, caught.value.kind) == (STEP, "grad")


def test_every_n_steps_compares_the_recorded_steps(tmp_path):
    sparse = {"every_n_steps": 4}
    whole = train(tmp_path, Recipe(options=sparse))
    for name, options in {"alike": sparse, "each": {}, "other": {"every_n_steps": 3}}.items():
        resumed = train(tmp_path, Recipe(options=options), name, whole.checkpoints[2])
        assert_same_ending(whole, resumed)
        assert resumed.report.verified_steps == 2
    recipe = Recipe(partial(Faulty, "param"), options=sparse)
    assert diverge(tmp_path, recipe, whole.checkpoints[2]).report.divergence.step == 8


ALTERED = {
    "param": ("first.bias", lambda saved: flip_bit(saved["state_dict"]["first.bias"])),
    "buffer": ("norm.running_mean", lambda saved: flip_bit(saved["state_dict"]["norm.running_mean"])),
    "optimizer": ("first.weight.exp_avg", lambda saved: flip_bit(saved["optimizer_states"][0]["state"][0]["exp_avg"])),
    "lr": (NAMES["lr"], lambda saved: saved["optimizer_states"][0]["param_groups"][0].update(lr=0.5)),
}


@pytest.mark.parametrize("kind", ALTERED)
def test_an_altered_checkpoint_is_caught_before_the_first_step(tmp_path, whole, kind):
    name, edit = ALTERED[kind]
    run = diverge(tmp_path, Recipe(), edit_checkpoint(whole.checkpoints[2], edit))
    error = run.report.divergence
    assert (error.check, error.kind, error.names, error.step) == ("restore", kind, [name], 3)
    assert whole.checkpoints[2].name in str(error)
    assert not run.model.seen


class StripsFrozen(Model):
    strict_loading = False

    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        del checkpoint["state_dict"]["first.weight"]


def test_the_restore_check_looks_at_the_live_state(tmp_path):
    source = train(tmp_path, Recipe(StripsFrozen)).checkpoints[2]
    assert train(tmp_path, Recipe(StripsFrozen), "resumed", source).report.status == "verified"
    assert diverge(tmp_path, Recipe(StripsFrozen, seed=5), source).report.divergence.names == ["first.weight"]


def test_an_opaque_object_is_named_once_and_raises_no_alarm(tmp_path):
    loader = partial(DataLoader, Rows(), BATCH, collate_fn=lambda rows: [torch.stack(rows), iter(rows)])
    with pytest.warns(UserWarning, match="not covered") as warned:
        whole = train(tmp_path, Recipe(train=loader))
    assert sum("list_iterator" in str(warning.message) for warning in warned) == 1
    with pytest.warns(UserWarning, match="not covered"):
        assert train(tmp_path, Recipe(train=loader), "resumed", whole.checkpoints[2]).report.status == "verified"
