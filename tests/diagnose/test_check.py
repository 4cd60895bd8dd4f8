"""`check` on real scripts. Each run of a script starts a Python, so most of these are slow."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import takewhile

import psutil
import pytest

from lightning_det.cli import main
from tests.diagnose.scripts import JITTER, files_in, processes_in, source
from tests.support.processes import REPOSITORY

OTHER_NAMESPACE = "pytorch_lightning" if os.environ.get("LIGHTNING") == "lightning.pytorch" else "lightning.pytorch"
PASSES = (0, "same", "same")


@pytest.mark.slow
def test_a_clean_script_passes_and_its_files_stay_untouched(check, project):
    (project / "saved").mkdir()
    (project / "saved" / "last.ckpt").write_text("the user's own")
    before = files_in(project)
    checked = check(
        "--steps=14",
        trainer="""logger=pl.loggers.CSVLogger("logs"), log_every_n_steps=1, callbacks=[
            pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=2, save_last=True),
            pl.callbacks.LearningRateMonitor(),
        ], profiler=pl.profilers.SimpleProfiler("profiles", "fit")""",
        loader="num_workers=2, persistent_workers=True",
        step="""
            assert self.trainer.estimated_stepping_batches == 36 and self.trainer.max_steps == -1
            assert isinstance(self.logger, pl.loggers.CSVLogger) and self.global_step < 14
            self.logger.experiment.add_scalar("loss", loss)
        """,
        validation="""self.log("seconds", time.perf_counter() % 1)""",
        methods="""
            def on_train_epoch_end(self):
                self.trainer.save_checkpoint("by_hand.ckpt")
        """,
        before_fit="trainer.logger.log_hyperparams(dict(rate=1)); trainer.logger.save()",
        fit="""
            try:
                trainer.fit(model, *loaders, ckpt_path="last")
            finally:
                torch.save(model.state_dict(), "final.pt")
        """,
    )
    assert checked.verdicts == PASSES, checked
    repeats, resumes = checked.outcome["repeats"], checked.outcome["resumes"]
    assert (repeats["steps"], resumes["first_step"], resumes["last_step"]) == (14, 7, 13)
    assert repeats["harmless"] == {"metric": ["seconds"]}
    [added] = checked.outcome["notes"]  # and none for the clock reading that the script keeps
    assert added.startswith("The script has no Deterministic() callback")
    assert checked.outcome["runs"] == checked.errors.count("Run ") == 3
    assert files_in(project) == before


@pytest.mark.slow
def test_the_text_names_a_varying_operator_in_the_other_namespace(project, capsys):
    text = source(namespace=OTHER_NAMESPACE, top=JITTER, forward="x = jitter(x)  # [red]")
    (project / "train.py").write_text(text)
    assert main(["check", "--steps", "4", "--", sys.executable, "train.py"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    number = text.splitlines().index("        x = jitter(x)  # [red]") + 1
    assert printed.startswith("Repeats: no First at: step 0 (epoch 0, batch 0) on rank 0 Differs: loss;")
    assert (
        f"mine::jitter, forward, rank 0 Module: block (Block) Line: train.py:{number} x = jitter(x) # [red]" in printed
    )
    assert "Resumes: no" in printed and "Not reached in 4 steps: validation, epoch's end." in printed


def test_a_crash_in_training_gives_the_scripts_own_output(check):
    checked = check(step="print('[bold]so far'); assert batch_idx < 2, 'it broke'")
    assert checked.status == 2 and "exited with status 1" in checked.outcome["error"]
    assert "[bold]so far" in checked.errors and "AssertionError: it broke" in checked.errors


def test_a_failure_of_the_probe_is_not_blamed_on_the_script(check):
    """The script saves nothing by itself, and would catch the error."""
    checked = check(
        trainer="enable_checkpointing=False",
        methods="def on_save_checkpoint(self, checkpoint): checkpoint['rows'] = (row for row in [])",
        fit="import contextlib\nwith contextlib.suppress(Exception): trainer.fit(model, *loaders)",
    )
    assert checked.status == 2 and checked.outcome["error"].startswith("lightning-det's own probe failed"), checked
    assert "cannot pickle 'generator'" in checked.outcome["error"] and "Traceback" in checked.errors


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            [sys.executable, "-c", "print('only', 'this')"],
            "only this\nlightning-det: the script ended without training",
        ),
        ([sys.executable, "-c", "import os; os.kill(os.getpid(), 9)"], "the script was killed"),
        (["./absent.py"], "cannot start ./absent.py"),
        ([], "there is no command"),
    ],
)
def test_a_command_that_does_not_train_cannot_be_judged(project, capsys, monkeypatch, command, message):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))  # without the tests' sitecustomize, as most users have none
    assert main(["check", "--", *command]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_a_process_that_the_script_detached_is_ended_too(project, capsys):
    detach = "import subprocess as s; print('started', s.Popen(['sleep', '600'], start_new_session=True).pid)"
    bystander = subprocess.Popen(["sleep", "600"], cwd=project.parent)
    try:
        assert main(["check", "--", sys.executable, "-c", detach]) == 2
        assert "started" in capsys.readouterr().err and not processes_in(project)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()


def test_outside_check_the_entry_point_does_nothing(monkeypatch):
    import _lightning_det_entry
    from tests.support.namespace import pl

    monkeypatch.delenv(_lightning_det_entry.JOB_VARIABLE, raising=False)
    save = pl.Trainer.save_checkpoint
    assert _lightning_det_entry.callbacks() == [] and pl.Trainer.save_checkpoint is save


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_check_ends_the_script(project, tmp_path, number):
    (project / "train.py").write_text(source(loader="num_workers=1", step="open('began', 'w'); time.sleep(600)"))
    command = [sys.executable, "-m", "lightning_det", "check", "--allow-writes=.", "--", sys.executable, "train.py"]
    process = psutil.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)})
    while not (project / "began").exists():
        assert process.poll() is None
        time.sleep(0.2)
    assert len(processes_in(project)) >= 3
    process.send_signal(number)
    assert process.wait(60) == (2 if number == signal.SIGTERM else -number)
    deadline = time.monotonic() + 20
    while processes_in(project) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not processes_in(project)


@pytest.mark.slow
def test_a_verdict_is_printed_at_once_and_outlasts_an_interrupt(project):
    (project / "train.py").write_text(source(top=JITTER, forward="x = jitter(x)"))
    command = [sys.executable, "-m", "lightning_det", "check", "--json", "--steps=2", "--", sys.executable, "train.py"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert "Repeats: no\n" in list(takewhile(lambda line: not line.startswith("Run 3"), process.stderr))
    process.send_signal(signal.SIGINT)
    outcome = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, outcome["repeats"]["verdict"], outcome["resumes"]["verdict"]) == (
        1,
        "different",
        "unknown",
    )
    assert "interrupted" in outcome["repeats"]["cause"]["summary"] and not processes_in(project)


@pytest.mark.slow
def test_a_short_script_with_its_own_callback_a_tuner_and_accumulation_passes(check, project):
    checked = check(
        top="from lightning_det import Deterministic",
        trainer="""max_epochs=1, accumulate_grad_batches=4,
            callbacks=[Deterministic(ledger_dir="own", every_n_steps=5)]""",
        before_fit="""
            model.lr = 0.01
            trainer.validate(model, loaders[1])
            pl.tuner.Tuner(trainer).lr_find(model, *loaders, num_training=3, update_attr=False)
        """,
    )
    assert checked.verdicts == PASSES, checked
    assert (checked.outcome["repeats"]["steps"], checked.outcome["resumes"]["steps"]) == (12, 6)
    notes = [note[:38] for note in checked.outcome["notes"] if "self.began" not in note]
    assert notes == ["The script's first fit came to its end"]
    assert not files_in(project) and checked.outcome["runs"] == 3


@pytest.mark.slow
def test_a_resume_that_crashes_is_no_pass(check):
    checked = check(methods="def on_load_checkpoint(self, checkpoint): raise KeyError('no such entry')")
    assert checked.verdicts == (2, "same", "unknown") and "KeyError: 'no such entry'" in checked.errors


@pytest.mark.slow
def test_a_ledger_that_could_not_be_written_is_no_pass(check):
    """The files that it did write are whole, so only the run itself can tell."""
    top = """
        import os
        def full_disk(file, sync=os.fsync):
            if ".ledger" in os.readlink(f"/proc/self/fd/{file}"):
                raise OSError("no space left")
            sync(file)
    """
    checked = check("--steps=4", top=top, step="os.fsync = full_disk")
    assert checked.status == 2, checked
    assert "ledger is incomplete: cannot write the ledger" in checked.outcome["error"]


@pytest.mark.slow
def test_of_three_ranks_the_one_whose_backward_pass_varies_is_named(check):
    top = """
        class Shake(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            @staticmethod
            def backward(ctx, grad):
                return grad + (torch.distributed.get_rank() == 2) * random.SystemRandom().random()
    """
    checked = check(top=top, forward="x = Shake.apply(x)  # here", trainer="devices=3, strategy='ddp_fork'")
    assert checked.verdicts == (1, "different", "different")
    place = checked.outcome["repeats"]["cause"]["place"]
    checked.assert_names_the_marked_line(place)
    assert (place["rank"], place["phase"], place["function"]) == (2, "backward", "Shake")


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "namespace"), [("det_ddp", {"namespace": OTHER_NAMESPACE}), ("ddp_spawn", {})])
def test_three_ranks_that_lightning_starts_pass(check, project, strategy, namespace):
    is_ours = strategy == "det_ddp"
    checked = check(top="import lightning_det" * is_ours, trainer=f"devices=3, strategy={strategy!r}", **namespace)
    assert checked.verdicts == PASSES and checked.outcome["ranks"] == 3 and not files_in(project), checked
    assert is_ours != any("no Deterministic()" in note for note in checked.outcome["notes"])
