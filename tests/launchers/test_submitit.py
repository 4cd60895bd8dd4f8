"""submitit's requeue, under its local executor. The signal comes inside a step."""

import os
import signal
from functools import partial

import pytest
import submitit

from tests.support.model import Model
from tests.support.namespace import pl
from tests.support.processes import REPOSITORY, free_port
from tests.support.runs import Recipe, prepare

pytestmark = pytest.mark.launchers


class Preempted(Model):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_after_backward(self):
        if self.global_step == self.step and self.global_rank == self.trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR2)


class Task:
    """Saves in submitit's `checkpoint`, or leaves that to `OnExceptionCheckpoint` or `autoresume`."""

    def __init__(self, root, saver, step=None):
        self.root = root
        self.saver = saver
        self.step = step
        self.port = free_port()

    def __call__(self):
        job = submitit.JobEnvironment()
        ranks = {}
        if job.num_tasks > 1:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port), GLOO_SOCKET_IFNAME="lo")
            os.environ.update(LOCAL_RANK=str(job.local_rank), NODE_RANK="0", WORLD_SIZE=str(job.num_tasks))
            ranks = {"strategy": "ddp", "devices": job.num_tasks}
        savers = [pl.callbacks.OnExceptionCheckpoint(self.root, "stop")] if self.saver == "on_exception" else []
        options = {"autoresume": self.root / "job"} if self.saver == "autoresume" else {}
        recipe = Recipe(
            partial(Preempted, self.step), save=None, callbacks=lambda: savers, trainer=ranks, options=options
        )
        source = self.root / "stop.ckpt"
        self.run = prepare(
            self.root, recipe, "run", source if source.exists() else None, enable_checkpointing=bool(savers)
        )
        self.run.fit()
        return self.run.report.status, self.run.weights

    def checkpoint(self):
        if self.saver == "checkpoint":
            self.run.trainer.save_checkpoint(self.root / "stop.ckpt")
        return submitit.helpers.DelayedSubmission(Task(self.root, self.saver))


def results(task, ranks=1):
    executor = submitit.LocalExecutor(task.root / "logs")
    executor.update_parameters(timeout_min=10, tasks_per_node=ranks)
    return executor.submit(task).results()


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize(("saver", "ranks"), [("checkpoint", 1), ("on_exception", 2), ("autoresume", 1)])
def test_the_requeued_job_goes_on_exactly(tmp_path, saver, ranks):
    whole = results(Task(tmp_path / "whole", saver), ranks)
    requeued = results(Task(tmp_path / "requeued", saver, step=5), ranks)
    assert requeued == [("restored", weights) for _, weights in whole]


class TransformersTask:
    def __init__(self, root, step=None):
        self.root = root
        self.step = step

    def __call__(self):
        from lightning_det import attach, fingerprint
        from tests.transformers.jobs import Plan, Signals, build
        from tests.transformers.programs import masked

        trainer = build(Plan(masked, self.root, {"max_steps": 8, "save_steps": 100}))
        trainer.add_callback(Signals(signal.SIGUSR2, self.step))
        det = attach(trainer)
        trainer.train(resume_from_checkpoint=any(self.root.glob("checkpoint-*")))
        return det.report.status, fingerprint(trainer.model.state_dict())

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(TransformersTask(self.root))


def test_hugging_faces_trainer_saves_before_the_requeue(tmp_path):
    pytest.importorskip("transformers")
    _, weights = TransformersTask(tmp_path / "whole")()
    assert results(TransformersTask(tmp_path / "requeued", step=4)) == [("restored", weights)]
    assert (tmp_path / "requeued" / "checkpoint-5").exists()
