"""det_horovod on real Horovod. `make test-horovod` builds it and runs these."""

import importlib.util
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.strategies import job, stopped_job, test_stopped_jobs
from tests.strategies.test_launchers import assert_resumed, outcomes
from tests.support.namespace import pl
from tests.support.processes import ON_LOOPBACK, REPOSITORY, finish, kill_tree, on_ranks, python, start
from tests.support.scripts import assert_survives_a_kill
from tests.support.signals import signal_trees, slurm_variables, wait_until
from tests.test_examples import DIGITS

pytestmark = pytest.mark.horovod
TRAINER = f"import lightning_det, {pl.__name__} as pl; pl.Trainer(strategy='det_horovod', logger=False)"


def launched(*options):
    """Horovod listens on every interface, so it gets a network namespace that has only loopback."""
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--network-interface", "lo", *options]
    return [*ON_LOOPBACK, *launcher, "-np", 3, "-H", "127.0.0.1:3", sys.executable]


def horovodrun(*command, options=(), **expectations):
    return finish(start(*launched(*options), *command), **expectations)


def test_the_example(tmp_path):
    assert_survives_a_kill(tmp_path, *launched(), DIGITS / "train_horovod.py")


def test_kill_and_resume(tmp_path):
    command = (job.__file__, tmp_path, "det_horovod", 1, 1)
    horovodrun(*command, "whole", options=["--fusion-threshold-mb", 64])
    horovodrun(*command, "kill", succeeds=False)
    horovodrun(*command, "resume")
    assert_resumed(tmp_path, outcomes(tmp_path, "whole"))
    assert horovodrun(*command, "diverge").count("caught 6 1 param") == 3

    on_ranks(job.main, ddp := tmp_path / "ddp", "det_ddp", 3, 1, "whole")
    for ours, theirs in zip(outcomes(tmp_path, "whole"), outcomes(ddp, "whole"), strict=True):
        torch.testing.assert_close(torch.tensor(ours[0][-5]), torch.tensor(theirs[0][-5]), atol=1e-3, rtol=0)


def test_slurms_requeue(tmp_path):
    command, variables = (stopped_job.__file__, tmp_path, "det_horovod", 1), slurm_variables(tmp_path)
    horovodrun(*command, "whole")
    process = start("sh", "-c", "trap '' USR1; exec \"$@\"", "-", *launched(), *command, "stop", **variables)
    try:
        test_stopped_jobs.wait_for_ranks(tmp_path, process, 3)
        signal_trees(signal.SIGUSR1, process.pid)
        wait_until(lambda: (tmp_path / "scontrol.called").exists() or process.poll() is not None)
    finally:
        kill_tree(process.pid)
    assert (output := process.communicate()[0]) and (tmp_path / "scontrol.called").exists(), output
    finish(start(*launched(), *command, "resume", **variables))
    test_stopped_jobs.assert_exact(tmp_path, test_stopped_jobs.outcomes(tmp_path, "whole"))


def test_an_error_on_one_rank_ends_the_job_and_is_shown(tmp_path):
    output = horovodrun(stopped_job.__file__, tmp_path, "det_horovod", 1, "fail", succeeds=False)
    assert "ValueError: the real error" in output


def test_loop_configurations(tmp_path, pytestconfig):
    """All in one job, since starting one takes longer than a configuration."""
    output = horovodrun("-m", "tests.strategies.configurations", tmp_path, pytestconfig.getoption("every"))
    assert output.count("all resumed") == 3


def test_an_earlier_init_is_refused():
    output = python("-c", f"import horovod.torch as hvd; hvd.init(); {TRAINER}", succeeds=False)
    assert "hvd.init() has already been called" in output


def test_a_build_without_the_torch_extension_is_refused(tmp_path):
    installed = Path(importlib.util.find_spec("horovod").origin).parent
    shutil.copytree(installed, tmp_path / "horovod", ignore=shutil.ignore_patterns("mpi_lib_v2*"))
    output = python("-c", TRAINER, succeeds=False, PYTHONPATH=f"{tmp_path}:{REPOSITORY}")
    assert "built without its torch extension" in output
