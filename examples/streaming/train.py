"""Streams a shuffled Hugging Face dataset through two workers: `python train.py`. Kill it, and start it again.

It needs `datasets` and scikit-learn, whose handwritten digits (Alpaydin and Kaynak, 1998) it writes to local files.
"""

from pathlib import Path

import datasets
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_det import Deterministic, fingerprint

ROOT, SHARDS = Path("runs/streaming"), 8


def write_shards(folder):
    from sklearn.datasets import load_digits

    digits = load_digits()
    table = datasets.Dataset.from_dict({"pixels": digits.data / 16, "label": digits.target})
    unfinished = folder.with_suffix(".partial")  # so that a kill leaves no half-written dataset
    unfinished.mkdir(parents=True, exist_ok=True)
    for index in range(SHARDS):
        table.shard(SHARDS, index).to_parquet(unfinished / f"{index}.parquet")
    unfinished.rename(folder)


def add_noise(sample):
    return {"pixels": torch.tensor(sample["pixels"]) + 0.05 * torch.randn(64)}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch["pixels"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.003)


if __name__ == "__main__":
    if not (folder := ROOT / "data").exists():
        write_shards(folder)
    stream = datasets.load_dataset("parquet", data_files=f"{folder}/*.parquet", split="train", streaming=True)
    # Without `seed`, each process would shuffle in its own way. The buffer reads two shards at a time.
    stream = stream.shuffle(seed=42, buffer_size=200, max_buffer_input_shards=2).map(add_noise).with_format("torch")

    pl.seed_everything(42)
    model = Classifier()
    saver = pl.callbacks.ModelCheckpoint(ROOT, every_n_train_steps=75, save_last=True)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=4, default_root_dir=ROOT, callbacks=[Deterministic(), saver])
    trainer.fit(model, DataLoader(stream, batch_size=32, num_workers=2), ckpt_path="last")
    print(f"Weights: {fingerprint(model.state_dict()):016x}")
