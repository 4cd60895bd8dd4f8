"""Three ranks: `python train_ddp.py [DEVICES]`. Kill it whenever you like, and start it again on 3, 2 or 1 devices."""

import argparse

import pytorch_lightning as pl
from digits import Classifier, Digits

from lightning_det import fingerprint
from lightning_det.strategies.pytorch_lightning import DeterministicDDPStrategy

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="?", type=int, default=3)
    pl.seed_everything(42)
    model = Classifier()
    trainer = pl.Trainer(
        strategy=DeterministicDDPStrategy(ranks=3),
        accelerator="cpu",
        devices=parser.parse_args().devices,
        max_epochs=8,
        default_root_dir="runs/ddp",
        callbacks=[pl.callbacks.ModelCheckpoint("runs/ddp", every_n_train_steps=30, save_last=True)],
    )
    trainer.fit(model, Digits(workers=0), ckpt_path="last")
    trainer.print(f"Weights: {fingerprint(model.state_dict()):016x}")
