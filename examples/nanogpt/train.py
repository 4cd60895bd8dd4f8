"""Pre-training in the manner of nanoGPT. Kill it whenever you like, and start it again.

Run `python train.py`, or `torchrun --standalone --nproc-per-node 3 train.py`.
The six lines that are marked with a plus sign are all that lightning_det changes, beside indentation.
"""

import hashlib
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import CONTEXT, GPT, corpus
from torch.nn.parallel import DistributedDataParallel

from lightning_det import DeterministicLoop  # +

CHECKPOINT = Path("runs/nanogpt/last.ckpt")
STEPS = 120
WARMUP = 10
EVALUATE_EVERY = 40
ACCUMULATE = 2
BATCH_SIZE = 8

is_ddp = "RANK" in os.environ
if is_ddp:
    dist.init_process_group("gloo")
rank = int(os.environ.get("RANK", 0))
torch.manual_seed(42 + rank)
data = corpus()


def get_batch(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.randint(len(data[split]) - CONTEXT, (BATCH_SIZE, 1))
    places = starts + torch.arange(CONTEXT)
    return data[split][places], data[split][places + 1]


def rate_at(step: int) -> float:
    return 0.01 * min((step + 1) / WARMUP, (1 + math.cos(math.pi * step / STEPS)) / 2)


@torch.no_grad()
def evaluate() -> float:
    gpt.eval()
    losses = [gpt(*get_batch("val")) for _ in range(10)]
    gpt.train()
    return torch.stack(losses).mean().item()


def save(checkpoint: dict) -> None:
    CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
    draft = CHECKPOINT.with_suffix(".draft")  # so that a kill cannot leave half a checkpoint
    torch.save(checkpoint, draft)
    draft.replace(CHECKPOINT)


gpt = GPT()
model = DistributedDataParallel(gpt) if is_ddp else gpt
optimizer = torch.optim.AdamW(model.parameters())
x, y = get_batch("train")

with DeterministicLoop(model, optimizer, track=["x", "y"]) as loop:  # +
    if CHECKPOINT.exists():
        checkpoint = torch.load(CHECKPOINT, weights_only=True)
        gpt.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loop.load_state_dict(checkpoint["loop"])  # +
    for step in loop.steps(STEPS):  # +
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        if step % EVALUATE_EVERY == 0:
            state = loop.state_dict()  # + All ranks call it.
            if rank == 0:
                print(f"Step {step}: validation loss {evaluate():.3f}")
                save({"model": gpt.state_dict(), "optimizer": optimizer.state_dict(), "loop": state})  # +
        for number in range(ACCUMULATE):
            model.require_backward_grad_sync = number == ACCUMULATE - 1
            loss = model(x, y) / ACCUMULATE
            x, y = get_batch("train")  # the next batch is drawn while a GPU would still be busy
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

if rank == 0:
    weights = torch.nn.utils.parameters_to_vector(gpt.parameters()).detach()
    print(f"Weights: {hashlib.sha256(weights.numpy()).hexdigest()[:16]}")
if is_ddp:
    dist.destroy_process_group()
