"""A small network and scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998)."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10))


def loaders() -> tuple[DataLoader, DataLoader]:
    """For training and for validation."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    training, validation = TensorDataset(images[:1500], labels[:1500]), TensorDataset(images[1500:], labels[1500:])
    return DataLoader(training, 10, shuffle=True), DataLoader(validation, 99)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in loader])
    model.train()
    return hits.float().mean().item()
