"""Kills a training run, resumes it, and compares it with one that ran through: with Deterministic(), and without."""

import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from digits import Classifier, Digits

from lightning_det import Deterministic, DivergenceError

SAVE_EVERY, KILL_AT, FLIP_AT = 100, 170, 142


class Kill(pl.Callback):
    def setup(self, trainer, model, stage):
        os.setpgrp()  # so that the loader's workers die with the job

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if trainer.global_step == KILL_AT:
            print(f"SIGKILL at step {KILL_AT} (epoch {trainer.current_epoch}, batch {batch_idx})", flush=True)
            os.killpg(os.getpid(), signal.SIGKILL)


class FlipOneBit(pl.Callback):
    def on_after_backward(self, trainer, model):
        if trainer.global_step == FLIP_AT:
            model.features[3].weight.grad.view(torch.int32)[0, 0, 0, 0] ^= 1


def train(folder, deterministic, faults):
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "(?!lightning_det)")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)

    pl.seed_everything(42)
    det = Deterministic() if deterministic else None
    saver = pl.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=SAVE_EVERY, enable_version_counter=False)
    callbacks = [callback for callback in (det, saver, *faults) if callback]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=6, default_root_dir=folder, deterministic=True, callbacks=callbacks, **quiet
    )
    model = Classifier()
    try:
        trainer.fit(model, Digits(), ckpt_path="last")
    except DivergenceError as error:
        print(f"DivergenceError: {error}", flush=True)
        return
    if det and det.report.status != "fresh":
        print(f"lightning_det: resume {det.report.status}: {det.report.reason}.", flush=True)
    torch.save(model.state_dict(), folder / "weights.pt")


def run(folder, deterministic, *faults):
    """Trains in a new process. Returns the final weights, or None if it did not get that far."""
    process = multiprocessing.Process(target=train, args=(folder, deterministic, faults))
    process.start()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit("The training failed.")
    return torch.load(folder / "weights.pt") if (folder / "weights.pt").exists() else None


def resumes_exactly(root, deterministic):
    whole = run(root / "whole", deterministic)
    run(root / "killed", deterministic, Kill())
    resumed = run(shutil.copytree(root / "killed", root / "resumed"), deterministic)
    equal = all(torch.equal(whole[name], resumed[name]) for name in whole)
    print(f"The final weights {'equal' if equal else 'DIFFER from'} those of an uninterrupted run.", flush=True)
    return equal


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["lightning_det", "pytorch_lightning", "sklearn.datasets", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        ours, stock = Path(folder, "ours"), Path(folder, "stock")
        print("1. Trainer(callbacks=[Deterministic()])", flush=True)
        exact = resumes_exactly(ours, deterministic=True)
        print("\n2. Trainer(deterministic=True), without this package", flush=True)
        stock_exact = resumes_exactly(stock, deterministic=False)
        print(f"\n3. The first resume again, with one bit of one gradient flipped in step {FLIP_AT}", flush=True)
        caught = run(ours / "killed", True, FlipOneBit()) is None
    sys.exit(not (exact and caught and not stock_exact))
