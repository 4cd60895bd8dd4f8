"""Runs a program on one rank, as its author would have written it."""

from collections import Counter

import torch

from tests.differential.dice import SEED_GLOBAL, draw
from tests.differential.observation import Observation, Place, Tally
from tests.differential.sources import build
from tests.support.namespace import pl

_COUNTED_HOOKS = (
    *("setup", "teardown", "on_fit_start", "on_train_start", "on_train_end", "on_save_checkpoint"),
    *("on_train_epoch_end", "on_train_batch_start", "on_train_batch_end", "on_validation_epoch_end"),
)


class Witness:
    """Notes what the module sees."""

    def __init__(self, rank, tally):
        self.rank, self.count, self.observation = rank, tally.counter(), Observation()
        self.fit, self.turns = 0, Counter()

    def begin(self, what, stage):
        self.count(f"{stage}_dataloader" if what == "hook" else f"start of a {stage} pass")
        self.turns[what, stage, self.fit] += 1

    def _series(self, what, stage, source, worker=0):
        turn = self.turns["hook" if what == "hook" else "step", stage, self.fit] - 1
        return self.observation.draws[Place(what, stage, source, self.fit, turn, self.rank, worker)]

    def draw_globally(self, what, stage):
        for library in SEED_GLOBAL:
            self._series(what, stage, library).extend(draw(library) for _ in range(2))

    def see(self, stage, number, batch, *, has_order):
        indices, workers, draws = batch.T.tolist()
        self._series("samples", stage, number, workers[0]).extend(draws)
        if has_order:
            self._series("order", stage, number).append(tuple(indices))
        self.observation.coverage[stage, number, self.fit, self.turns["step", stage, self.fit] - 1].update(indices)


def _module(program, witness, make_data):
    """The witness stays in this closure, where the callback does not take it for the module's state."""

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def on_train_epoch_start(self):
            witness.begin("step", "train")

        def on_validation_epoch_start(self):
            witness.begin("step", "val")

        def training_step(self, batch):
            for number, part in enumerate(batch if len(program.train) > 1 else [batch]):
                witness.see("train", number, part, has_order=program.train[number].is_map)
            if program.model_draws:
                witness.draw_globally("step", "train")
            return self.weight.square().sum()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            witness.see("val", dataloader_idx, batch, has_order=program.val[dataloader_idx].is_map)
            if program.model_draws:
                witness.draw_globally("step", "val")

    def data_hook(stage):
        def hook(self):
            witness.begin("hook", stage)
            witness.draw_globally("hook", stage)
            return make_data(stage)

        return hook

    def counted(name):
        def hook(self, *arguments, **options):
            witness.count(name)

        return hook

    for name in _COUNTED_HOOKS:
        setattr(Module, name, counted(name))
    if program.built.startswith("in hooks"):
        for stage in ("train", "val") if program.val else ("train",):
            setattr(Module, f"{stage}_dataloader", data_hook(stage))
    return Module()


def seed_script(program, seed):
    if program.seeding == "by hand":
        for seed_global in SEED_GLOBAL.values():
            seed_global(seed)
    else:
        pl.seed_everything(seed, workers=program.seeding == "workers=True", verbose=False)


def _trainer(program, callback, folder):
    callbacks = [callback()] if callback else []
    if program.saves:
        callbacks.append(pl.callbacks.ModelCheckpoint(folder / "checkpoints", every_n_train_steps=3, save_top_k=-1))
    return pl.Trainer(
        accelerator="cpu",
        devices=program.ranks,
        strategy="ddp" if program.ranks > 1 else "auto",
        max_epochs=program.epochs,
        limit_val_batches=None if program.val else 0,
        num_sanity_val_steps=int(program.sanity_check),
        reload_dataloaders_every_n_epochs=int(program.built.endswith("each epoch")),
        use_distributed_sampler=program.lightning_slices,
        callbacks=callbacks,
        default_root_dir=folder,
        enable_checkpointing=program.saves,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def run_rank(program, callback, seed, folder, rank):
    tally = Tally(folder / f"calls{rank}", rank)
    witness = Witness(rank, tally)
    own_seed = seed + rank * program.seeds_by_rank

    def make_data(stage):
        return build(program, stage, rank, seed, tally) if getattr(program, stage) else None

    module, data = _module(program, witness, make_data), []
    if program.built == "once":
        # Under a seed of its own, or the first fit would start further into the script's numbers than the others.
        seed_script(program, own_seed + 500)
        data = [make_data("train"), make_data("val")]
    for fit in range(1 + len(program.later_fits)):
        witness.fit = fit
        if (offset := program.seed_offset(fit)) is not None:
            seed_script(program, own_seed + offset)
        if program.built == "each fit":
            data = [make_data("train"), make_data("val")]
        trainer = _trainer(program, callback, folder / f"fit{fit}")
        trainer.fit(module, *data)
        trainer.strategy.barrier()
    witness.observation.calls = tally.read()
    return witness.observation
