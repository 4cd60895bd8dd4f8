"""What a run pays for looking through a dataset that holds much: it must not grow with the size."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from benchmarks import models
from benchmarks.fitting import STOCK, fit
from benchmarks.timing import OURS, judged

SIZES = (10_000, 1_000_000)


class Record:
    def __init__(self, number: int) -> None:
        self.path, self.boxes = f"{number}.jpg", [number, number]


CONTENTS: dict[str, Callable[[int], Any]] = {
    "a list of records": lambda size: list(map(Record, range(size))),
    "an index by class": lambda size: {n: [(str(m), n) for m in range(size // 1000)] for n in range(1000)},
    "a replay buffer": lambda size: deque((torch.Size([n]), n, 0.0) for n in range(size)),
}


class Indexed(Dataset):
    def __init__(self, row: torch.Tensor, contents: Any) -> None:
        self.row, self.contents = row, contents

    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> tuple[torch.Tensor]:
        return (self.row * random.random(),)


class Streamed(IterableDataset):
    def __init__(self, row: torch.Tensor, contents: Any) -> None:
        self.rows = Indexed(row, contents)

    def __iter__(self) -> Iterator[tuple[torch.Tensor]]:
        if isinstance(self.rows.contents, deque):
            self.rows.contents.rotate()  # a buffer changes as the run goes on
        return map(self.rows.__getitem__, range(len(self.rows)))


def _seconds(contender: str, dataset: Callable[[torch.Tensor], Dataset]) -> float:
    """Three epochs, with six checkpoints."""
    model, (rows,) = models.one_layer()
    with TemporaryDirectory() as root:
        saver = pl.callbacks.ModelCheckpoint(root, every_n_train_steps=4)
        loader, start = DataLoader(dataset(rows[0]), 4), time.process_time()
        fit(contender, model, loader, max_epochs=3, callbacks=[saver], enable_checkpointing=True, default_root_dir=root)
        return time.process_time() - start


def large_data() -> None:
    for name, make in CONTENTS.items():
        for size in SIZES:
            contents = make(size)
            for kind in (Indexed, Streamed):
                dataset = partial(kind, contents=contents)
                ours, stock = (min(_seconds(each, dataset) for _ in range(3)) for each in (OURS, STOCK))
                print(f"{kind.__name__}, {name} of {size:,}: {ours - stock:.2f} s more, {judged(ours - stock, 2)}")
