"""A small CNN and scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998). Nothing here knows lightning_det."""

import random

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, dropout: float = 0.3, learning_rate: float = 0.003):
        super().__init__()
        self.learning_rate = learning_rate
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3))
        self.head = nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Dropout(dropout), nn.Linear(512, 10))

    def forward(self, images):
        return self.head(self.features(images))

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


class Augmented(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        shifted = self.images[index].roll(random.randint(-1, 1), 2)
        return shifted + 0.05 * torch.randn_like(shifted), self.labels[index]


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32, workers: int = 2):
        super().__init__()
        self.batch_size, self.workers = batch_size, workers
        digits = load_digits()
        self.images, self.labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)

    def train_dataloader(self):
        dataset = Augmented(self.images[:1500], self.labels[:1500])
        return DataLoader(dataset, self.batch_size, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.images[1500:], self.labels[1500:]), 99)
