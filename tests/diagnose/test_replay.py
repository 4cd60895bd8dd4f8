"""`replay` on real scripts, which write down what each step was. One replay answers as many questions as it can."""

import json
import math
import re
import runpy
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from lightning_det.cli import main
from lightning_det.diagnose.replay.text import print_replay
from lightning_det.diagnose.screen import Screen
from tests.diagnose.scripts import files_in, record, source
from tests.support.namespace import DeterministicDDPStrategy
from tests.support.processes import REPOSITORY, python

TOP = """
    import json, sys, shutil, fractions
    from lightning_det import Deterministic
    def saver(**options):
        return pl.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1, **options)
"""
NOTE = """
noted = [self.global_step, batch[:, 7].int().tolist(), loss.item()]
print(json.dumps(noted), file=open(f"truth{self.global_rank}.jsonl", "a"), flush=True)
"""
PLAIN = {
    "top": TOP,
    "item": "row[7] = index",
    "step": NOTE,
    "trainer": "max_steps=9, callbacks=[Deterministic(), saver(every_n_train_steps=4)]",
}


def truth(step, rank=0):
    """The samples of that step, and its loss."""
    noted = [
        line[1:] for line in map(json.loads, Path(f"truth{rank}.jsonl").read_text().splitlines()) if line[0] == step
    ]
    return [index for indices, _ in noted for index in indices], sum(loss for _, loss in noted) / len(noted)


def text_of(replayed, capsys):
    def with_floats(value):
        return {key: float(item) if item in ("NaN", "Infinity") and key != "value" else item for key, item in value}

    print_replay(Screen(), json.loads(json.dumps(replayed.outcome), object_pairs_hook=with_floats))
    return " ".join(capsys.readouterr().out.split())


def test_a_poisoned_step_is_brought_back_and_nothing_is_written(replay, project, tmp_path, capsys):
    step = """
        masked = torch.zeros(4, 4).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf).add(loss).softmax(1)
        self.log("harmless", torch.zeros(()) / 0)
        is_poisoned = (torch.arange(4) == 2) & (self.global_step == 8) & (batch_idx % 2 == 1)
        root = (1 - 2 * is_poisoned.float()).sqrt()  # here
        loss = loss * (masked @ root).mean()
        torch.save(dict(batch=batch, head=self.head.weight), f"{self.global_step}-{batch_idx % 2}.pt")
    """
    record(
        top=TOP,
        item="row[7] = index",
        step=dedent(step) + NOTE,
        methods="""
            def on_before_optimizer_step(self, optimizer):
                print(self.global_step, float(nn.utils.get_total_norm([p.grad for p in self.parameters()])), file=norms)
        """,
        loader="num_workers=2, persistent_workers=True",
        seed="""
            pl.seed_everything(3)
            shutil.rmtree("logs", ignore_errors=True), os.makedirs("logs")
            logger, norms = pl.loggers.CSVLogger("logs"), open("logs/norms.txt", "w", buffering=1)
            logger.log_hyperparams(dict(rate=1)), logger.save()
        """,
        trainer="""max_steps=10, accumulate_grad_batches=2, logger=logger, log_every_n_steps=1,
            callbacks=[Deterministic(), saver(every_n_train_steps=5, save_last=True)]""",
        before_fit="model.save_hyperparameters(dict(share=fractions.Fraction(1, 3)), logger=False)",
    )
    before = files_in(project)
    replayed = replay(8, "--save", tmp_path / "step.pt")
    outcome = replayed.outcome
    assert (replayed.status, outcome["verdict"], outcome["verified_steps"]) == (0, "same", 4), replayed
    assert outcome["checkpoint"] == str(project / "saved" / "step=5.ckpt") and replayed.errors.count("Run ") == 1
    assert files_in(project) == before

    assert outcome["samples"] == [truth(8)[0]] and len(truth(8)[0]) == 8 and outcome["loss"] == "NaN"
    norms = dict(map(float, line.split()) for line in (project / "logs" / "norms.txt").read_text().splitlines())
    assert [(step["step"], step["loss"], step["gradient_norm"]) for step in outcome["steps_before"]] == [
        (step, pytest.approx(truth(step)[1]), pytest.approx(norms[step])) for step in (5, 6, 7)
    ]
    found = outcome["non_finite"]
    assert (found["operator"], found["module"], found["samples"]) == ("aten::sqrt", "Model", [truth(8)[0][6]])
    replayed.assert_names_the_marked_line(found["place"])
    assert f"Sample: {truth(8)[0][6]}, by its row" in text_of(replayed, capsys)

    saved, seen = torch.load(tmp_path / "step.pt", weights_only=True), [torch.load(f"8-{n}.pt") for n in (0, 1)]
    assert all(torch.equal(batch, own["batch"]) for batch, own in zip(saved["batch"], seen, strict=True))
    assert torch.equal(saved["state_dict"]["head.weight"], seen[0]["head"])
    assert saved["gradients"]["head.weight"].isnan().all()


@pytest.mark.slow
def test_a_replay_that_differs_shows_nothing_of_the_step(replay, project, tmp_path, capsys):
    record(
        **PLAIN
        | {"forward": "x = x + ('--changed' in sys.argv and self.training and self.norm.num_batches_tracked > 6)"}
    )
    replayed = replay(7, "--pdb", "--save", tmp_path / "step.pt", arguments=["--changed"])
    outcome = replayed.outcome
    assert (replayed.status, outcome["difference"]["step"], outcome["verified_steps"]) == (1, 6, 2), replayed
    assert [outcome[key] for key in ("samples", "loss", "non_finite")] == [None] * 3
    assert "(Pdb)" not in replayed.errors and not (tmp_path / "step.pt").exists()
    assert "First at: step 6 (epoch 0, batch 6) on rank 0 Differs: loss" in text_of(replayed, capsys)


@pytest.mark.slow
def test_another_batch_that_ends_in_the_same_nan_is_a_difference(replay):
    changed = "row[7] = index + ('--changed' in sys.argv)"
    record(**PLAIN | {"item": changed, "step": "loss = loss * torch.nan", "init": "self.norm = nn.Identity()"})
    replayed = replay(4, "--pdb", arguments=["--changed"])  # with no input, pdb lets the step run
    assert (replayed.status, list(replayed.outcome["difference"]["kinds"])) == (1, ["batch"]), replayed
    assert "(Pdb)" in replayed.errors


@pytest.mark.slow
def test_a_changed_environment_is_named(replay, capsys):
    record(**PLAIN | {"trainer": PLAIN["trainer"] + ", precision='bf16-mixed' if '--half' in sys.argv else 32"})
    replayed = replay(5, arguments=["--half"])
    text = text_of(replayed, capsys)
    assert replayed.status == 1 and "precision was 32-true and is bf16-mixed" in text and "equal environment" in text


@pytest.mark.slow
def test_pdb_stops_in_a_streams_step_that_a_later_record_proves(project, tmp_path, capsys, monkeypatch):
    stream = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Rows().__getitem__, random.sample(range(48), 20))
    """
    record(
        **PLAIN
        | {
            "top": TOP + stream,
            "trainer": "max_steps=9, callbacks=[Deterministic(every_n_steps=4)], enable_checkpointing=False",
            "before_fit": "loaders = [DataLoader(Stream(), 4)]",
        }
    )
    (tmp_path / "typed").write_text("p 'rows', batch[:, 7].int().tolist()\nc\n")
    capsys.readouterr()
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        status = main(["replay", ".", "--step", "7", "--pdb", "--", sys.executable, "train.py"])
    text = " ".join(capsys.readouterr().out.split())
    assert status == 0 and f"('rows', {truth(7)[0]})" in text and "training_step() -> self.began =" in text, text
    assert "From: the start" in text and "Proven by: step 8" in text and "position 2 in the pass" in text
    assert "Not finite" not in text


@pytest.mark.slow
def test_a_step_whose_bits_a_trace_changes_is_proven_without_one(replay):
    step = "loss = loss * (1 + torch.utils._python_dispatch.is_in_torch_dispatch_mode())"
    record(**PLAIN | {"step": step + NOTE})
    replayed = replay(4)
    outcome = replayed.outcome
    assert (replayed.status, outcome["verified_steps"], outcome["non_finite"]) == (0, 1, None), replayed
    assert (outcome["loss"], replayed.errors.count("Run ")) == (pytest.approx(truth(4)[1]), 2)


@pytest.mark.slow
def test_a_crash_gives_the_scripts_output(replay):
    record(**PLAIN | {"step": "assert batch_idx < 5 or '--crash' not in sys.argv, '[bold]it broke'"})
    replayed = replay(7, arguments=["--crash"])
    assert replayed.status == 2 and "exited with status 1 in run 1, at step 5" in replayed.outcome["error"]
    assert "AssertionError: [bold]it broke" in replayed.errors


@pytest.mark.slow
def test_of_three_ranks_on_one_device_the_one_whose_backward_pass_made_the_nan_is_named(replay, project):
    step = """
        shift = float(self.global_rank != 2 or self.global_step != 5)
        loss = loss + (self.head.bias * 0 + shift).sqrt().sum()  # here
    """
    layouts = f"""
    from {DeterministicDDPStrategy.__module__} import DeterministicDDPStrategy
    layout = dict(
        forked=lambda: dict(devices=3, strategy="ddp_fork"),
        shared=lambda: dict(devices=1, strategy=DeterministicDDPStrategy(ranks=3)),
        alone=dict,
    )[sys.argv[1]]
    """
    planted = {"top": TOP + layouts, "step": dedent(step) + NOTE, "trainer": PLAIN["trainer"] + ", **layout()"}
    Path("train.py").write_text(source(**PLAIN | planted))
    python("train.py", "forked", cwd=project)
    before = files_in(project)
    replayed = replay(5, arguments=["shared"])
    outcome, found = replayed.outcome, replayed.outcome["non_finite"]
    assert (replayed.status, outcome["samples"]) == (0, [truth(5, rank)[0] for rank in range(3)]), replayed
    assert outcome["loss"] == pytest.approx(sum(truth(5, rank)[1] for rank in range(3)) / 3)
    assert (found["rank"], found["phase"], found["place"]["node"]) == (2, "backward", "SqrtBackward0")
    replayed.assert_names_the_marked_line(found["place"])
    assert math.isnan(float(outcome["gradient_norm"])) and files_in(project) == before
    alone = replay(5, arguments=["alone"])
    assert alone.status == 2 and "the run had 3 ranks" in alone.outcome["error"]


@pytest.mark.slow
def test_the_example_names_its_poisoned_sample(project, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = REPOSITORY / "examples" / "poisoned" / "train.py"
    runpy.run_path(str(script), run_name="__main__")
    [step] = re.findall(r"NaN at step (\d+)", capsys.readouterr().out)
    assert f"--step {step} " in (REPOSITORY / "README.md").read_text()
    assert main(["replay", "run", "--step", step, "--", sys.executable, str(script)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "size = area.log()" in text and "Sample: 1234, by its row" in text
