"""A loop under Fabric: `python with_fabric.py [DEVICES]`. Kill it whenever you like, and start it again."""

import argparse
from pathlib import Path

import torch
from lightning_fabric import Fabric
from parts import accuracy, loaders, network
from torch.nn import functional as F

from lightning_det import DeterministicLoop, fingerprint

CHECKPOINT = Path("runs/fabric/last.ckpt")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("devices", nargs="?", type=int, default=1)
fabric = Fabric(accelerator="cpu", devices=parser.parse_args().devices)
fabric.launch()
fabric.seed_everything(42)
model = network()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.003))
training, validation = fabric.setup_dataloaders(*loaders())

with DeterministicLoop(model, optimizer, ledger_dir="runs/fabric/ledger") as loop:
    state = {"model": model, "optimizer": optimizer, "loop": loop}
    if CHECKPOINT.exists():
        fabric.load(CHECKPOINT, state)
    for epoch in loop.epochs(6):
        for images, labels in loop.batches(training):
            loss = F.cross_entropy(model(images), labels)
            loop.record(loss=loss)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            if loop.step % 200 == 199:
                fabric.save(CHECKPOINT, state)
        with loop.validation():
            fabric.print(f"Epoch {epoch}: accuracy {accuracy(model, validation):.3f}")

fabric.print(f"Weights: {fingerprint(model.state_dict()):016x}")
