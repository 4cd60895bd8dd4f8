"""The hand-written loop behind `loop1_scheduled`. It loads its own scheduler, and its model has a phase.

Like `exact_run`, it never rounds, and must never change. `python -m tests.formats.scheduled_loop FOLDER` writes a new
fixture.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lightning_det import DeterministicLoop

# The steps that are done at each checkpoint. Both lie in the second epoch, and only the first is stored.
SAVES = {"early": 7, "late": 9}
STEPS = 12


def train(root, source=None):
    """The outcome and the report."""
    torch.manual_seed(1)
    model = torch.nn.ParameterList([torch.zeros(2, dtype=torch.float64)])
    model.phase = "warmup"
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = DataLoader(range(STEPS), 2, shuffle=True)
    with DeterministicLoop(model, optimizer, ledger_dir=root / "ledger", on_divergence="raise") as loop:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loop": loop}
        for name, state in torch.load(root / source, weights_only=True).items() if source else ():
            parts[name].load_state_dict(state)
        for _ in loop.epochs(2):
            for batch in loop.batches(loader):
                optimizer.zero_grad()
                (model[0] * batch * len(model.phase)).sum().backward()
                optimizer.step()
                scheduler.step()
                for due in (name for name, done in SAVES.items() if done == loop.step + 1):
                    torch.save({name: part.state_dict() for name, part in parts.items()}, root / f"{due}.ckpt")
            model.phase = "finetune"
    return {"weight": model[0].tolist(), "scheduler": scheduler.last_epoch}, loop.report


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(train(Path(sys.argv[1]))[0])
    Path(sys.argv[1], "late.ckpt").unlink()
