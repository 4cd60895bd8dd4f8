"""A loop in plain PyTorch. Kill it whenever you like, and start it again."""

from pathlib import Path

import torch
from parts import accuracy, loaders, network
from torch.nn import functional as F

from lightning_det import DeterministicLoop, fingerprint

CHECKPOINT = Path("runs/plain/last.ckpt")

torch.manual_seed(42)
model, (training, validation) = network(), loaders()
optimizer = torch.optim.AdamW(model.parameters(), 0.003)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)

with DeterministicLoop(model, optimizer, ledger_dir="runs/plain/ledger") as loop:
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loop": loop}
    if CHECKPOINT.exists():
        for name, saved in torch.load(CHECKPOINT, weights_only=True).items():
            state[name].load_state_dict(saved)
    for epoch in loop.epochs(6):
        for images, labels in loop.batches(training):
            loss = F.cross_entropy(model(images), labels)
            loop.record(loss=loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loop.step % 200 == 199:
                draft = CHECKPOINT.with_suffix(".draft")  # so that a kill cannot leave half a checkpoint
                torch.save({name: part.state_dict() for name, part in state.items()}, draft)
                draft.replace(CHECKPOINT)
        scheduler.step()
        with loop.validation():
            print(f"Epoch {epoch}: accuracy {accuracy(model, validation):.3f}")

print(f"Weights: {fingerprint(model.state_dict()):016x}")
