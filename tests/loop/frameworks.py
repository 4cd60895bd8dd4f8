"""One script under each way to distribute and save it, written as that library's manual shows."""

import os
import signal
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_det import DeterministicLoop
from tests.loop.script import Rows, Script, Stream, seed_all
from tests.support.namespace import pl
from tests.support.processes import Job, on_ranks


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def join_ranks():
    if world_size() > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", rank=rank(), world_size=world_size())


class Plain(Script):
    """Each rank has a seed of its own, and so its own dropout and buffers. Two batches make a step of the optimizer."""

    saves, killed_at = ("step 4", "epoch 0"), None

    def make_loader(self):
        return DataLoader(Rows(8 * world_size()), 2, shuffle=True)

    def set_up(self):
        self.inner = self.model
        self.wrap()
        seed_all(self.seed + rank())

    def wrap(self):
        join_ranks()
        if world_size() > 1:
            self.model = DistributedDataParallel(self.model)
            self.loader = DataLoader(rows := self.loader.dataset, 2, sampler=DistributedSampler(rows))

    def step(self, batch):
        if self.loop.step == self.killed_at:
            world_size() == 1 or dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.train_on(batch, is_due=self.loop.step % 2)

    def train_on(self, batch, is_due):
        with nullcontext() if is_due or world_size() == 1 else self.model.no_sync():
            self.forward(batch).backward()
        if is_due:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def write(self, path):
        checkpoint = {name: part.state_dict() for name, part in self.parts().items()}
        if rank() == 0:
            torch.save(checkpoint, path)


class PassesTheInnerModel(Plain):
    def make_loop(self):
        return DeterministicLoop(self.inner, self.optimizer, **self.options)


class WithFabric(Plain):
    def wrap(self):
        fabric = __import__("lightning_fabric" if pl.__name__ == "pytorch_lightning" else "lightning")
        self.fabric = fabric.Fabric(accelerator="cpu", devices=world_size())
        self.fabric.launch()
        self.model, self.optimizer = self.fabric.setup(self.model, self.optimizer)
        self.loader = self.fabric.setup_dataloaders(self.loader)

    def train_on(self, batch, is_due):
        with self.fabric.no_backward_sync(self.model, enabled=not is_due):
            self.fabric.backward(self.forward(batch))
        if is_due:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def write(self, path):
        self.fabric.save(path, self.parts())

    def read(self, path):
        self.fabric.load(path, self.parts())


class WithAccelerate(Plain):
    """Its windows of three batches are cut short at the loader's end, which the prepared loader has to tell."""

    def make_accelerator(self):
        from accelerate import Accelerator

        return Accelerator(cpu=True, gradient_accumulation_steps=3)

    def wrap(self):
        os.environ["RANK"] = str(rank())
        self.accelerator = self.make_accelerator()
        self.model, self.optimizer, self.loader = self.accelerator.prepare(self.model, self.optimizer, self.loader)
        self.updates = []

    def make_loop(self):
        self.accelerator.register_for_checkpointing(loop := super().make_loop(), self.scheduler)
        return loop

    def train_on(self, batch, is_due):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.forward(batch))
            self.optimizer.step()
            self.optimizer.zero_grad()
        assert self.accelerator.sync_gradients == (self.loop.step % 4 >= 2)

    def write(self, path):
        self.accelerator.save_state(path)

    def read(self, path):
        self.accelerator.load_state(path)


class DispatchesAStream(WithAccelerate):
    """Rank 0 reads for all, and the last batch is short."""

    saves = ("step 4", "epoch 0", "step 3")

    def make_loader(self):
        return DataLoader(Stream(8 * world_size() - 2 * (world_size() > 1)), 2)

    def forward(self, batch):
        return super().forward(batch.repeat(2, 1))


class WithDCP(Plain):
    def parts(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler, "loop": self.loop}

    def write(self, path):
        dcp.save(self.parts(), checkpoint_id=path)

    def read(self, path):
        dcp.load(parts := self.parts(), checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"])


def _be_killed(kind, folder):
    script = kind(folder)
    script.killed_at = 8
    script.run()


def _resume_and_compare(kind, folder):
    (folder / "whole").mkdir(exist_ok=True)
    whole, outcomes = kind(folder / "whole").run(), []
    for place in kind.saves:
        resumed = kind(folder).run(place)
        outcomes.append((resumed.report.status, resumed.report.verified_steps, resumed.weights == whole.weights))
    return outcomes, whole.journal, whole.weights


def assert_survives_a_kill(kind, folder, ranks):
    """Returns each rank's journal and weights of a whole run."""
    killed = Job(ranks, _be_killed, kind, folder)
    for process in killed.processes:
        process.join(240)
    killed.kill()
    assert -signal.SIGKILL in [process.exitcode for process in killed.processes], killed.results()
    results = on_ranks(_resume_and_compare, kind, folder, ranks=ranks)
    for outcomes, _, _ in results:
        assert outcomes == [("verified", steps, True) for steps in (3, 4, 4)[: len(kind.saves)]]
    assert len(list((folder / "ledger").iterdir())) == 1
    return [result[1:] for result in results]
