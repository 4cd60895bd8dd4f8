"""Models that go wrong in one chosen place, as negative controls."""

import random

import torch

from tests.support.model import Model

STEP = 6
NAMES = {
    "batch": "batch",
    "rng": "python",
    "lr": "optimizers[0].param_groups[0]",
    "loss": "loss",
    "grad": "first.weight",
    "param": "last.bias",
    "buffer": "norm.running_var",
    "optimizer": "norm.weight.exp_avg",
}


def flip_bit(tensor, bit=0):
    getattr(tensor, "_local_tensor", tensor).detach().view(-1)[-1:].view(torch.int32).bitwise_xor_(1 << bit)


class Faulty(Model):
    """Changes one kind of thing by as little as possible, in one step, on one rank."""

    def __init__(self, kind, step=STEP, rank=0):
        super().__init__()
        self.kind, self.step, self.rank, self.is_due = kind, step, rank, False

    def strikes(self, kind):
        return self.is_due and self.kind == kind

    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        self.is_due = (self.global_step, self.global_rank) == (self.step, self.rank)
        if self.strikes("batch"):
            flip_bit(batch, 20)
        if self.strikes("lr"):
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 1.01

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.strikes("rng"):
            loss = loss * (1 + random.random())
        return loss + 1 if self.strikes("loss") else loss

    def on_after_backward(self):
        if self.strikes("grad"):
            flip_bit(self.first.weight.grad)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self.strikes("param"):
            flip_bit(self.last.bias)
        if self.strikes("buffer"):
            flip_bit(self.norm.running_var)
        if self.strikes("optimizer"):
            flip_bit(self.trainer.optimizers[0].state[self.norm.weight]["exp_avg"])


def edit_checkpoint(path, edit):
    checkpoint = torch.load(path, weights_only=True)
    edit(checkpoint)
    torch.save(checkpoint, path)
    return path
