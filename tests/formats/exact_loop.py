"""The hand-written loop behind a stored fixture. Like `exact_run`, it never rounds, and must never change.

`python -m tests.formats.exact_loop FOLDER` writes a new fixture.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from lightning_det import DeterministicLoop
from tests.formats.exact_run import Integers

SAVES = {"epoch.ckpt": 4, "window.ckpt": 7}


def train(root, source=None):
    torch.manual_seed(1 if source is None else 2)
    model = torch.nn.ParameterList([torch.zeros(5, dtype=torch.float64)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    loader = DataLoader(Integers(), 2, shuffle=True)
    with DeterministicLoop(model, optimizer, ledger_dir=root / "ledger", on_divergence="raise") as loop:
        parts = {"model": model, "optimizer": optimizer, "loop": loop}
        for name, state in torch.load(root / source, weights_only=True).items() if source else ():
            parts[name].load_state_dict(state)

        def save_if_due(file, done):
            if not source and done == SAVES[file]:
                torch.save({name: part.state_dict() for name, part in parts.items()}, root / file)

        for _ in loop.epochs(3):
            for batch in loop.batches(loader):
                loop.record(loss=(loss := (model[0] * torch.randint(2, (5,)) * batch).sum()))
                loss.backward()
                if loop.step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                save_if_due("window.ckpt", loop.step + 1)
            save_if_due("epoch.ckpt", loop.step)
    return model[0].tolist(), loop.report


if __name__ == "__main__":
    print(train(Path(sys.argv[1]))[0])
