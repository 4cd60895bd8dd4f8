"""A training script for real launchers: `job.py ROOT STRATEGY DEVICES NODES ACTION`.

ACTION is whole, kill, resume, diverge or endless.
STRATEGY is a name, or `ranks=R`. Each rank leaves its outcome in a file. Each node of torchrun has its own ledger.
"""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import torch

from lightning_det import DivergenceError
from tests.support.data import shuffled, validation
from tests.support.faults import Faulty
from tests.support.namespace import DeterministicDDPStrategy, pl
from tests.support.runs import Recipe, prepare

KILLED_AT, SAVED_AT = 8, 5


class Leaves(pl.Callback):
    def __init__(self, root, action):
        self.root, self.action = root, action

    def on_fit_start(self, trainer, module):
        torch.manual_seed(0)  # DDP has seeded again and Horovod has not, and their results are compared

    def on_train_batch_start(self, trainer, *arguments):
        if self.action == "kill" and trainer.global_step == KILLED_AT:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, trainer, module):
        weights = [parameter.tolist() for parameter in (*module.parameters(), *module.buffers())]
        outcome = [weights, trainer.strategy.report.status, trainer.strategy.report.verified_steps]
        Path(self.root, f"{self.action}{trainer.global_rank}.json").write_text(json.dumps(outcome))


def main(root, strategy, devices, nodes, action):
    if ranks := strategy.partition("ranks=")[2]:
        strategy = DeterministicDDPStrategy(ranks=int(ranks))
    is_endless = action == "endless"
    recipe = Recipe(
        partial(Faulty, "param" if action == "diverge" else None, rank=1),
        partial(shuffled, 48, num_workers=int(is_endless), persistent_workers=is_endless),
        validation,
        callbacks=lambda: [Leaves(root, action)],
        save={"every_n_train_steps": SAVED_AT},
        trainer={"strategy": strategy, "devices": int(devices), "num_nodes": int(nodes)},
        options={"ledger_dir": f"{root}/node{os.environ['GROUP_RANK']}"} if "GROUP_RANK" in os.environ else None,
    )
    run = prepare(root, recipe, action, max_epochs=-1 if is_endless else 3)
    source = None if action in ("whole", "kill", "endless") else f"{root}/kill/0000.ckpt"
    try:
        run.trainer.fit(run.model, recipe.train(), recipe.val(), ckpt_path=source)
    except DivergenceError as error:
        print("caught", error.step, error.rank, error.kind, flush=True)
    print("report", run.trainer.strategy.report.status, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
