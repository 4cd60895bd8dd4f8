"""`lightning-det run` around real commands."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from lightning_det.autoresume import variables
from lightning_det.autoresume.entropy import keep_seeds
from lightning_det.cli import main
from tests.autoresume.commands import RUN, SCRIPT, results_in, steps_in, to_its_end, until_step
from tests.autoresume.program import Killed, fit, kill, start_again
from tests.support.processes import Job, finish, free_port, kill_tree, start


def test_output_input_and_the_exit_status_pass_through(tmp_path):
    code = "import sys; print(sys.stdin.read(), sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    command = [*RUN, tmp_path, "--", sys.executable, "-c", code, "--every", "--", "$x y"]
    done = subprocess.run(command, input="given", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "given ['--every', '--', '$x y'] False\n")
    assert "nothing was saved" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGPIPE])
def test_signals_reach_the_command(tmp_path, number):
    process = start(*RUN, tmp_path, "--", "sh", "-c", "echo $$; exec sleep 60")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(number)
    assert process.wait(30) == -number


def test_the_scripts_files_are_real_and_its_sitecustomize_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    code = "import sitecustomize; open('result', 'w').write(str(sitecustomize.mine))"
    path = os.pathsep.join([str(tmp_path), str(SCRIPT.parents[2])])
    finish(start(*RUN, "job", "--", sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=path))
    assert (tmp_path / "result").read_text() == "True"


def test_a_missing_program_is_named(tmp_path):
    process = start(*RUN, tmp_path, "--", "no-such-program")
    assert "cannot start no-such-program" in finish(process, succeeds=False) and process.returncode == 127


@pytest.mark.parametrize(
    "arguments, error",
    [
        (["job"], "there is no command"),
        (["job", "python", "train.py"], "Put -- before"),
        (["job", "--every", "soon", "--", "true"], "90s, 15m or 2h"),
        (["s3://bucket", "--", "true"], "local or mounted"),
    ],
)
def test_bad_arguments_are_named(arguments, error, capsys):
    with pytest.raises(SystemExit):
        main(["run", *arguments])
    assert error in capsys.readouterr().err


@pytest.mark.slow
def test_a_live_job_and_another_script_are_refused(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "train.py")
    process, _ = until_step(tmp_path, sys.executable, script, 1, 1000, every="2", steps=4)
    try:
        assert "another job is running" in to_its_end(tmp_path, sys.executable, script, 1, 1000, succeeds=False)
    finally:
        process.terminate()
    assert process.wait(60) == 143
    script.write_text(script.read_text().replace("batch.cos()", "batch.sin()"))
    output = to_its_end(tmp_path, sys.executable, script, 1, 1000, "auto", succeeds=False)
    assert "it differs in the script's code, the script's arguments." in output


@pytest.mark.slow
def test_a_finished_script_prints_the_same_and_keeps_its_logs(tmp_path):
    def losses():
        with (tmp_path / "lightning_logs" / "fixed" / "metrics.csv").open() as file:
            return [row["loss"] for row in csv.DictReader(file) if row["loss"]]

    first = to_its_end(tmp_path, sys.executable, SCRIPT, 1, 2)
    logged = losses()
    again = to_its_end(tmp_path, sys.executable, SCRIPT, 1, 2)
    assert (results_in(again), steps_in(again), losses()) == (results_in(first), [], logged)
    assert len(logged) == 2 and "nothing was saved" not in first


def _script_of_a_command(root, start, *data, killed_at=None):
    os.environ.update({variables.FOLDER: str(root / "job"), variables.START: start})
    start_again()
    try:
        return [len(fit(root, data=each, max_epochs=1, at=(killed_at, kill)).steps) for each in data]
    except Killed:
        return None


def test_the_scripts_of_one_command_count_their_fits_together(tmp_path):
    def script(start, *data, killed_at=None):
        return Job(1, partial(_script_of_a_command, killed_at=killed_at), tmp_path, start, *data).results()[0]

    assert script("first", 0, 1) == [5, 5]
    assert script("first", 2, killed_at=4) is None
    assert script("first", 2) == [2], "a launcher has started the script again"
    assert [script("second", 0, 1), script("second", 2), script("second", 2)] == [[0, 0], [0], [5]]


DRAWS = """
import os, pathlib, random, sys, numpy, torch
from lightning_det.autoresume import entropy, variables
print(random.random(), numpy.random.rand(), torch.rand(1).item())
if sys.argv[1] == "trains":
    entropy.keep_seeds(pathlib.Path(os.environ[variables.FOLDER]), [os.environ[variables.SEED]])
"""


@pytest.mark.slow
def test_only_a_process_that_trains_draws_as_in_its_first_start(tmp_path):
    def draws(role, rank="0"):
        command = [*RUN, tmp_path, "--", sys.executable, "-c", DRAWS, role]
        return subprocess.check_output(command, env=os.environ | {"RANK": rank}, text=True).split()

    first = draws("trains")
    assert draws("trains") == first
    assert len({*first, *draws("trains", rank="1"), *draws("helps"), *draws("helps")}) == 12


def test_ranks_that_look_alike_at_their_start_keep_no_seed(tmp_path):
    keep_seeds(tmp_path, ["alike 1", "alike 2", "parent 3", "parent 3", None])
    assert json.loads((tmp_path / "seeds.json").read_text()) == {"parent": 3}


@pytest.mark.slow
def test_a_script_without_a_seed_keeps_its_split(tmp_path):
    text = SCRIPT.read_text().replace("pl.seed_everything(3)", "print('Rows', torch.randperm(96).tolist())")
    (tmp_path / "train.py").write_text(text)
    outputs = [to_its_end(tmp_path, sys.executable, "train.py", 1, 1) for _ in range(2)]
    first, again = (re.findall("Rows.*", output) for output in outputs)
    assert first and first == again and not steps_in(outputs[1])


def launchers():
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    return {
        "torchrun": (*torchrun, f"--master-port={free_port()}", SCRIPT, 2, 2),
        "ddp_spawn": (sys.executable, SCRIPT, 2, 2, "ddp_spawn"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "ddp_spawn"])
def test_it_goes_on_in_the_second_fit_under_a_launcher(tmp_path, launcher):
    whole = results_in(to_its_end(tmp_path / "whole", *launchers()[launcher]))
    process, log = until_step(tmp_path, *launchers()[launcher], every="5", steps=24 + 8)
    (kill_tree if launcher == "ddp_spawn" else lambda _: process.terminate())(process.pid)
    assert process.wait(60) != 0
    last = steps_in(log.read_text())[-1]
    output = to_its_end(tmp_path, *launchers()[launcher])
    assert len(whole) == 2 and results_in(output) == whole
    assert steps_in(output) == list(range(last + 1 if launcher == "torchrun" else steps_in(output)[0], 24))
    assert steps_in(output)[0] >= 5


@pytest.mark.slurm
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs SLURM")
def test_a_requeued_job_goes_on_inside_srun(tmp_path):
    whole = results_in(to_its_end(tmp_path / "whole", sys.executable, SCRIPT, 2, 4))
    (root := tmp_path / "requeued").mkdir()
    isolated = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc", "sh"]
    cluster = Path(__file__).parents[1] / "strategies" / "one_node_slurm.sh"
    command = (*RUN, "job", "--", sys.executable, SCRIPT, 2, 4)
    process = start(*isolated, cluster, *command, cwd=root, SECONDS_A_STEP="0.1")
    while process.poll() is None and not ((root / "job.log").exists() and steps_in((root / "job.log").read_text())):
        time.sleep(0.1)
    for name in ("waiting0", "waiting1"):  # the cluster's script then sends the signal
        (root / name).touch()
    output = finish(process)
    assert "Restarts=1" in output and results_in(output) == whole, output
    assert len(steps_in(output)) == 2 * 4 * 12
