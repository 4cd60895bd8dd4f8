"""The seeded training run that the programs in this folder share."""

import logging
import sys
import tempfile
import warnings

import pytorch_lightning as pl
import torch


def fit(model_class, accelerator="cuda", ckpt_path=None, **trainer_options):
    """Trains a new model from the seed 0, and returns it."""
    if not torch.cuda.is_available():
        sys.exit("This example shows what happens on a GPU. Run it on a machine with a CUDA device.")
    logging.disable(logging.INFO)
    pl.seed_everything(0, verbose=False)
    model = model_class()
    options = {"max_epochs": 1, "enable_checkpointing": False} | trainer_options
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        trainer = pl.Trainer(
            accelerator=accelerator,
            devices=1,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(model, ckpt_path=ckpt_path)
    return model


def compare(first, second):
    """Says whether two models have the same weights."""
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    gap = torch.stack([(a.detach() - b.detach()).abs().max() for a, b in pairs]).max()
    return "equal weights" if gap == 0 else f"weights differ by {gap:.1e}"
