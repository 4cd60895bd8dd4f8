"""Three ranks: `python train_ddp.py`. Kill it whenever you like, and start it again."""

import pytorch_lightning as pl
from digits import Classifier, Digits

import lightning_det

if __name__ == "__main__":
    pl.seed_everything(42)
    model = Classifier()
    saver = pl.callbacks.ModelCheckpoint("runs/ddp", every_n_train_steps=50, save_last=True)
    trainer = pl.Trainer(
        strategy="det_ddp", accelerator="cpu", devices=3, max_epochs=8, default_root_dir="runs/ddp", callbacks=[saver]
    )
    trainer.fit(model, Digits(workers=0), ckpt_path="last")
    trainer.print(f"Weights: {lightning_det.fingerprint(model.state_dict()):016x}")
