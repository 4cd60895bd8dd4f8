"""Runs a program in real processes: whole, killed, and resumed."""

import hashlib
import os
import shutil
import signal
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import lightning_det
from tests.support.processes import Job, as_a_node

ARGUMENTS = {
    "max_steps": 24,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "save_steps": 5,
    "logging_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "report_to": [],
    "disable_tqdm": True,
    "use_cpu": True,
}


@dataclass
class Plan:
    program: Any
    folder: Any
    arguments: dict = field(default_factory=dict)
    options: dict | None = field(default_factory=dict)  # of `attach`; None trains without it
    resume: Any = None  # a step, or what `train` takes
    signal_at: tuple[int, int] | None = None  # the signal, and the `global_step` during which it comes
    ranks: int = 1


@dataclass
class Outcome:
    weights: str
    steps: int
    logs: list
    report: Any
    warnings: list[str]
    error: Exception | None
    kept: Any  # what the program's trainer has in `kept`


class Signals(transformers.TrainerCallback):
    def __init__(self, number, step):
        self.number = number
        self.step = step

    def on_pre_optimizer_step(self, args, state, control, **_):
        is_its_rank = self.number == signal.SIGKILL or args.process_index == args.world_size - 1
        if state.global_step == self.step and is_its_rank:
            os.kill(os.getpid(), self.number)


def digest_of(model):
    tensors = (getattr(each, "_local_tensor", each).detach().cpu().double() for each in model.parameters())
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()


def build(plan):
    transformers.set_seed(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trainer = plan.program(ARGUMENTS | {"output_dir": str(plan.folder)} | plan.arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _on_rank(plan):
    torch.multiprocessing.set_start_method("fork", force=True)
    torch.multiprocessing.current_process().name = "MainProcess"  # or a collator takes it for a worker
    os.setsid()
    if plan.ranks > 1:
        is_a_node = "NCCL_HOSTID" in os.environ
        rank = os.environ["NODE_RANK" if is_a_node else "LOCAL_RANK"]
        os.environ.update(RANK=rank, LOCAL_WORLD_SIZE=str(1 if is_a_node else plan.ranks))
    trainer = build(plan)
    if plan.signal_at:
        trainer.add_callback(Signals(*plan.signal_at))
    resume = f"{plan.folder}/checkpoint-{plan.resume}" if type(plan.resume) is int else plan.resume
    error = None
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        det = None if plan.options is None else lightning_det.attach(trainer, **plan.options)
        try:
            trainer.train(resume_from_checkpoint=resume)
        except (lightning_det.DivergenceError, ValueError) as raised:
            error = raised
    ours = [str(each.message) for each in warned if str(each.message).startswith("lightning_det")]
    logs = [
        {name: value for name, value in entry.items() if name in ("step", "loss", "eval_loss", "learning_rate")}
        for entry in trainer.state.log_history[:-1]
    ]
    kept = getattr(trainer, "kept", None)
    return Outcome(digest_of(trainer.model), trainer.state.global_step, logs, det and det.report, ours, error, kept)


def start(*arguments, **options):
    plan = Plan(*arguments, **options)
    if plan.ranks > 1 and not (ARGUMENTS | plan.arguments)["use_cpu"]:
        return Job(plan.ranks, as_a_node, _on_rank, plan)
    return Job(plan.ranks, _on_rank, plan)


def run(*arguments, **options):
    """Rank 0's outcome, or None if it was killed."""
    return start(*arguments, **options).results()[0]


def assert_resumes(root, program, steps=(5, 10), *, killed_at=22, status="verified", **plan):
    """By default from inside the first epoch and from its last step. Gives the whole run."""
    whole = run(program, root / "whole", **plan)
    assert (whole.error, whole.warnings) == (None, [])
    assert run(program, root / "run", signal_at=(signal.SIGKILL, killed_at), **plan) is None
    shutil.copytree(root / "run", root / "killed")
    for step in steps:
        shutil.rmtree(root / "run")
        shutil.copytree(root / "killed", root / "run")
        resumed = run(program, root / "run", resume=step, **plan)
        assert (resumed.report.status, resumed.error, resumed.warnings) == (status, None, []), resumed.report
        assert (resumed.weights, resumed.steps, resumed.kept) == (whole.weights, whole.steps, whole.kept)
        assert resumed.logs == whole.logs
    return whole
