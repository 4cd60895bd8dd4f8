"""Small datasets that draw on every generator."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

WIDTH, ROWS, BATCH = 5, 16, 4


def jitter():
    return torch.rand(WIDTH) / 9 + np.random.normal() / 9 + random.gauss(0, 0.1)


class Rows(Dataset):
    """The first column is the row's number, and is never augmented."""

    def __init__(self, size=ROWS, augmented=True):
        self.size, self.augmented = size, augmented

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        row = torch.arange(WIDTH).add(index * 0.7).cos() + self.noise()
        row[0] = index
        return row

    def noise(self):
        return jitter() if self.augmented else 0


class Stream(IterableDataset):
    """Shuffles through a buffer, and splits itself between the workers."""

    def __init__(self, size=ROWS):
        self.rows = Rows(size)

    def __iter__(self):
        worker, waiting = get_worker_info(), []
        for index in range(len(self.rows))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]:
            waiting.insert(random.randint(0, len(waiting)), self.rows[index])
            if len(waiting) == 3:
                yield waiting.pop()
        yield from waiting


class StatefulStream(IterableDataset):
    def __init__(self, size=ROWS):
        self.rows, self.next_index, self.loaded = Rows(size), 0, []

    def __iter__(self):
        worker = get_worker_info()
        share = range(len(self.rows))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        while self.next_index < len(share):
            self.next_index += 1
            self.loaded.append(share[self.next_index - 1])
            yield self.rows[self.loaded[-1]]
        self.next_index = 0

    def state_dict(self):
        return {"next_index": self.next_index}

    def load_state_dict(self, state):
        self.next_index = state["next_index"]


def shuffled(size=ROWS, **options):
    return DataLoader(Rows(size), BATCH, shuffle=True, **options)


def validation():
    return DataLoader(Rows(2 * BATCH), BATCH)
