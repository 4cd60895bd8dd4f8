"""Runs a program on one rank under Hugging Face's Trainer, which has one loader in each stage."""

import os

import torch
import transformers
from torch.utils.data import DataLoader

from lightning_det.data.batch_loader import stop_workers
from tests.differential.observation import Tally
from tests.differential.program import BATCH_SIZE, SAMPLES_A_RANK
from tests.differential.script import Witness, seed_script
from tests.differential.sources import build

_COUNTED_HOOKS = ("on_train_begin", "on_step_begin", "on_step_end", "on_evaluate", "on_save", "on_epoch_end")


class _AsTensor:
    def __init__(self, collate):
        self.collate = collate

    def __call__(self, rows):
        return torch.from_numpy(self.collate(rows))


def _trainer(program, witness, data, folder):
    """The witness stays in this closure, where the package does not take it for the trainer's state."""

    class Counter(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            witness.begin("step", "train")

    def counted(name):
        def hook(*_, **__):
            witness.count(name)

        return hook

    for name in _COUNTED_HOOKS:
        setattr(Counter, name, counted(name))

    class Trainer(transformers.Trainer):
        def _loader(self, stage):
            """Accelerate slices the loaders that do not slice themselves."""
            loader = data[stage]
            is_for_accelerate = program.ranks == 1 or (program.lightning_slices and getattr(program, stage)[0].is_map)
            return self.accelerator.prepare(loader) if is_for_accelerate else loader

        def get_train_dataloader(self):
            return self._loader("train")

        def get_eval_dataloader(self, _=None):
            witness.begin("step", "val")
            if not hasattr(self, "_eval_dataloaders"):
                self._eval_dataloaders = self._loader("val")
            return self._eval_dataloaders

        def _get_num_items_in_batch(self, *_):
            return None

        def floating_point_ops(self, _):
            return 0

        def _see(self, stage, batch):
            witness.see(stage, 0, batch, has_order=getattr(program, stage)[0].is_map)
            if program.model_draws:
                witness.draw_globally("step", stage)

        def compute_loss(self, model, inputs, **_):
            self._see("train", inputs)
            return model(torch.ones(1)).sum()

        def prediction_step(self, model, inputs, *_, **__):
            self._see("val", inputs)
            return None, None, None

    settings = transformers.TrainingArguments(
        folder,
        max_steps=program.epochs * SAMPLES_A_RANK // BATCH_SIZE,
        eval_strategy="epoch" if program.val else "no",
        save_strategy="steps" if program.saves else "no",
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(torch.nn.Linear(1, 1), settings, eval_dataset=[], callbacks=[Counter()])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def run_rank(program, attach, seed, folder, rank):
    if program.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE=str(program.ranks))
    tally = Tally(folder / f"calls{rank}", rank)
    witness = Witness(rank, tally)
    own_seed = seed + rank * program.seeds_by_rank
    data = {}

    def make_data():
        for stage in ("train", "val") if program.val else ("train",):
            data[stage] = loader = build(program, stage, rank, seed, tally)
            if isinstance(loader, DataLoader):
                loader.collate_fn = _AsTensor(loader.collate_fn)

    if program.built == "once":
        seed_script(program, own_seed + 500)
        make_data()
    for fit in range(1 + len(program.later_fits)):
        witness.fit = fit
        offset = program.seed_offset(fit)
        if offset is not None:  # a new Trainer seeds by itself, so a fit without a seed is one of the same trainer
            trainer = _trainer(program, witness, data, str(folder / f"fit{fit}"))
            if attach:
                attach(trainer)
            seed_script(program, own_seed + offset)
        if program.built == "each fit":
            make_data()
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        # Lightning ends persistent workers with each fit. Left running, they would not see the next fit's seed.
        for loader in data.values():
            if isinstance(loader, DataLoader):
                stop_workers(loader)
    witness.observation.calls = tally.read()
    return witness.observation
